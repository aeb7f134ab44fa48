"""The three commands on a GPU, on rendered frames with tiny random models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from depthcal.demo.scenes import render_dataset
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_clip

CLI = Path(__file__).parents[1] / "cli.py"


@pytest.mark.cuda
@pytest.mark.integration
def test_extract_train_and_evaluate_on_cuda(tmp_path):
    def run_command(line):
        result = subprocess.run([sys.executable, CLI, *line.split()], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "Triton cannot run" not in result.stderr and "uses autograd" not in result.stderr
        print(f"$ depthcal {line}\n{result.stdout}")

    render_dataset(tmp_path / "data/rooms", "rooms", 24, 8, (96, 128))
    write_tiny_backbone(tmp_path / "backbone")
    write_tiny_clip(tmp_path / "clip")
    run_command("extract --dataset rooms --root data/rooms --backbone ./backbone --text-encoder ./clip --device cuda")
    run_command("train-heads --recipe paper --device cuda")
    scores = {}
    for device in "cuda", "cpu":
        run_command(f"evaluate --device {device} --json {device}.json")
        scores[device] = json.loads((tmp_path / f"{device}.json").read_text())
    assert scores["cuda"]["images"] == 8
    for method, expected in scores["cpu"]["methods"].items():
        assert scores["cuda"]["methods"][method] == pytest.approx(expected, abs=1e-4)
