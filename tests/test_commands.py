"""Invalid command lines fail with a short message, before any work."""

import logging
from pathlib import Path

import pytest
from click.testing import CliRunner

from depthcal.commands import console, main
from depthcal.frozen import hub


@pytest.fixture
def run_failing(tmp_path, monkeypatch):
    """Runs a command that must fail, in a directory that holds only `file`, and returns its standard error."""
    monkeypatch.chdir(tmp_path)
    Path("file").touch()

    def run_command(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code != 0
        assert list(Path().iterdir()) == [Path("file")]
        return result.stderr

    return run_command


@pytest.mark.parametrize(
    "prefix",
    [
        "demo --out",
        "predict file --out",
        "export --out",
        "report --out",
        "train-heads --out",
        "evaluate --json",
        "evaluate --save-depth",
        "extract --dataset mycam --manifests",
        "caption --dataset mycam --manifests",
    ],
)
def test_unwritable_output_is_rejected_first(run_failing, tmp_path, prefix):
    assert f"Cannot write in {tmp_path / 'file'} (Not a directory)" in run_failing(f"{prefix} file/sub/out")


def test_directory_is_rejected_as_output_file(run_failing):
    assert "is a directory" in run_failing("evaluate --json .")


@pytest.mark.parametrize(
    ("typed", "expected"), [("train", "train-heads"), ("eval", "evaluate"), ("predcit", "predict")]
)
def test_a_mistyped_command_gets_a_suggestion(run_failing, typed, expected):
    assert f"Did you mean '{expected}'?" in run_failing(typed)


def test_a_mistyped_data_set_gets_a_suggestion(run_failing):
    assert "write --dataset kitti" in run_failing("extract --dataset kiti --root .")
    assert "write --dataset" not in run_failing("extract --dataset kitchen --root .")


def test_download_in_several_calls_is_logged_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    with caplog.at_level(logging.INFO, "depthcal"):
        for pattern in ("config.json", "model.safetensors"):
            hub.fetch_model_files("someone/in-steps", [pattern])
    assert caplog.text.count("Fetching someone/in-steps") == 1


def test_reused_progress_bar_resets_its_timer(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr("rich.console.monotonic", lambda: now[0])
    with console.report_progress() as progress:
        for now[0], done in [(0, 0), (1, 5), (100, 0), (103, 5)]:
            progress("Captions", done, 5)
    assert "5/5 0:00:03" in capsys.readouterr().err


def test_an_interrupted_command_says_whether_it_resumes(run_failing, monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(console, "report_progress", raise_interrupt)
    assert run_failing("extract --dataset mycam") == "\nRun the same command again to resume.\nAborted!\n"
    assert run_failing("verify") == "\nAborted!\n"
