"""The command that installs an optional extra."""

import shlex
from importlib import metadata


def format_install_command(extra: str) -> str:
    """Return a pip command that installs the requirements of `extra`.

    It names the requirements, because an install from a wheel or a git URL has no checkout, and `depthcal` on a
    package index is not this project. Without package metadata, the code is being run from a checkout.
    """
    try:
        parsed = [line.partition(";") for line in metadata.requires("depthcal") or ()]
    except metadata.PackageNotFoundError:
        parsed = []
    requirements = [name.strip() for name, _, marker in parsed if marker.strip() == f'extra == "{extra}"']
    return shlex.join(["pip", "install", *(requirements or [f".[{extra}]"])])
