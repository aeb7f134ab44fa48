"""The install commands in the errors for missing extras."""

from importlib import metadata

from depthcal.utils.extras import format_install_command


def test_command_names_the_requirements_of_the_extra(monkeypatch):
    requirements = ["numpy>=2", 'triton; sys_platform == "linux"', 'onnx>=1; extra == "onnx"', 's3fs; extra == "s3"']
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)
    assert format_install_command("onnx") == "pip install 'onnx>=1'"


def test_command_installs_the_checkout_without_package_metadata(monkeypatch):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", raise_not_found)
    assert format_install_command("app") == "pip install '.[app]'"
