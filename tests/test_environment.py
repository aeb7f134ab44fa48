"""Installation environments: a default Python of another version, and a read-only install and home directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from depthcal.demo.scenes import render_dataset
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_text_encoder

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]
VERSION = "{}.{}".format(*sys.version_info)


def write_failing_interpreter(path):
    """Write a stub that fails the version check, as an interpreter of another version does."""
    path.parent.mkdir(parents=True)
    path.write_text("#!/bin/sh\nexit 1\n")
    path.chmod(0o755)


def test_venv_is_rebuilt_with_the_required_interpreter(tmp_path):
    def create_venv(*arguments):
        environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
        command = [ROOT / "tools/create_venv.sh", VERSION, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    write_failing_interpreter(tmp_path / "bin/python3")
    write_failing_interpreter(tmp_path / ".venv/bin/python")
    assert f"needs Python {VERSION}, which was not found" in create_venv().stderr
    assert f"PYTHON=python3 is not Python {VERSION}" in create_venv("python3").stderr
    assert (tmp_path / ".venv/bin/python").exists()

    (tmp_path / f"bin/python{VERSION}").symlink_to(Path(sys.executable).resolve())
    result = create_venv()
    assert (result.returncode, result.stdout) == (0, f"Rebuilding .venv with Python {VERSION}.\n"), result.stderr
    assert subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True).startswith(
        f"Python {VERSION}."
    )
    assert create_venv().stdout == ""


COMMANDS = """
import sys
from depthcal.commands import main
for line in sys.argv[1:]:
    main(line.split(), standalone_mode=False)
"""


def test_commands_run_with_a_read_only_install_and_home(tmp_path):
    # Permissions do not restrict root, so regular files occupy the paths of the cache directories instead.
    package = shutil.copytree(
        ROOT / "pipeline", tmp_path / "site/depthcal", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in list(package.rglob("__init__.py")):
        path.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG", "HF_", "MPL"))
    }
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(package.parent), "HF_HUB_OFFLINE": "1"}

    render_dataset(tmp_path / "data/rooms", "rooms", 4, 2, (48, 64))
    write_tiny_backbone(tmp_path / "backbone")
    write_tiny_text_encoder(tmp_path / "text")
    commands = [
        "extract --dataset rooms --root data/rooms --backbone ./backbone --text-encoder ./text --views 0",
        "train-heads --epochs 1 --out heads",
        "evaluate --heads heads --json scores.json",
        "predict data/rooms/test/rgb --heads heads --caption Room --out depth",
        "verify",
        "list",
    ]
    command = [sys.executable, "-c", COMMANDS, *commands]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "scores.json").exists() and len(list(tmp_path.glob("depth/*.npy"))) == 2
    assert not list(package.rglob("*.nbi"))
