"""OpenVINO as a peer, in floating point and quantized to int8 by NNCF. It needs the `bench` extra."""

import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def _import_without_telemetry(name: str) -> ModuleType:
    sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then send no usage statistics
    return import_module(name)


def convert_network(network: nn.Module, pixels: Tensor) -> Any:
    """Return an OpenVINO model for inputs with the shape of `pixels`."""
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(
            network, (pixels,), path := Path(directory) / "model.onnx", external_data=False, verbose=False
        )
        return _import_without_telemetry("openvino").Core().read_model(path.read_bytes())


def quantize_model(model: Any, calibration_inputs: Sequence[Tensor]) -> Any:
    """Return `model` in int8, with NNCF's settings for transformers, which include SmoothQuant."""
    nncf = _import_without_telemetry("nncf")
    dataset = nncf.Dataset([x.numpy() for x in calibration_inputs])
    return nncf.quantize(
        model.clone(), dataset, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration_inputs)
    )


def compile_model(model: Any, stream_count: int = 1) -> Any:
    settings = {"PERFORMANCE_HINT": "LATENCY"} if stream_count == 1 else {"NUM_STREAMS": stream_count}
    return _import_without_telemetry("openvino").compile_model(model, "CPU", settings)


def compile_queue(model: Any, stream_count: int) -> Any:
    """Return an `AsyncInferQueue` that runs `stream_count` images at once."""
    return _import_without_telemetry("openvino").AsyncInferQueue(compile_model(model, stream_count), stream_count)
