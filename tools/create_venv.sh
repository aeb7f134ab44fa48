#!/bin/sh
# Usage: tools/create_venv.sh VERSION [INTERPRETER]
# Ensure that ./.venv is a virtual environment of Python VERSION, such as 3.14, whichever Python is the default.
set -eu
version=$1
interpreter=${2:-}

has_version() {
    "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2>/dev/null
}

list_candidates() {
    printf '%s\n' "python$version" python3 python "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version"*/bin/python
    uv python find --system --no-python-downloads "$version" 2>/dev/null || true
}

if has_version .venv/bin/python && .venv/bin/python -m pip --version >/dev/null 2>&1; then
    exit 0
fi
if [ -z "$interpreter" ]; then
    interpreter=$(list_candidates | while read -r candidate; do
        if has_version "$candidate"; then echo "$candidate" && break; fi
    done)
    if [ -z "$interpreter" ]; then
        echo "depthcal needs Python $version, which was not found on PATH, in pyenv or in uv." >&2
        echo "Install it (for example: uv python install $version), or run: make PYTHON=/path/to/python$version" >&2
        exit 1
    fi
elif ! has_version "$interpreter"; then
    echo "PYTHON=$interpreter is not Python $version. Set it to a Python $version interpreter, or unset it." >&2
    exit 1
fi
if [ -e .venv ]; then
    echo "Rebuilding .venv with Python $version."
fi
"$interpreter" -m venv --clear .venv
