"""Download the wheels that `make cuda` installs on an offline GPU host.

Run it on a machine with network access, then copy the checkout, with `.whl/`, to the host. The defaults suit an x86-64
Linux image with Python 3.12, torch, transformers, Triton, Numba, pytest and the usual scientific packages.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = {
    "zarr": ["donfig", "google-crc32c", "msgspec", "numcodecs"],
    "dask": ["distributed", "locket", "partd", "tblib", "tornado", "zict"],
    "open_clip_torch": ["ftfy", "wcwidth"],
    "pooch": ["platformdirs"],
}
"""Each dependency that such an image lacks, with those of its own dependencies that the image also lacks."""
PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def download_wheels(packages: list[str], python_version: str, output_directory: Path) -> None:
    """Replace the wheels in `output_directory` with the latest release of each of `packages`."""
    with tempfile.TemporaryDirectory() as download_directory:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += [f"--python-version={python_version}", *(f"--platform={platform}" for platform in PLATFORMS)]
        if subprocess.run([*command, "--dest", download_directory, *packages]).returncode:
            sys.exit(f"pip could not download the wheels. {output_directory} is unchanged.")
        output_directory.mkdir(exist_ok=True)
        for wheel in output_directory.glob("*.whl"):  # pip refuses to install two versions of one package
            wheel.unlink()
        for wheel in Path(download_directory).iterdir():
            (output_directory / wheel.name).write_bytes(wheel.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", help="further requirements that the host lacks")
    parser.add_argument("--python-version", default="3.12", help="the host's Python version (default: %(default)s)")
    arguments = parser.parse_args()
    output_directory = Path(__file__).resolve().parents[1] / ".whl"
    packages = [name for package, dependencies in PACKAGES.items() for name in (package, *dependencies)]
    download_wheels(packages + arguments.packages, arguments.python_version, output_directory)
    wheels = list(output_directory.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.1f} MB, in {output_directory}")


if __name__ == "__main__":
    main()
