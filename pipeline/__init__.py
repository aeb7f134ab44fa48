"""Metric depth from a frozen relative-depth model.

    import depthcal
    metres = depthcal.load()("photo.jpg").depth

Each name is imported when it is first used. None is also the name of a submodule, which would replace it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import DepthcalError as DepthcalError
    from .evaluate import CompareConfig as CompareConfig
    from .evaluate import EvaluateConfig as EvaluateConfig
    from .evaluate import compare_heads as compare_heads
    from .evaluate import evaluate_heads as evaluate_heads
    from .extract import ExtractConfig as ExtractConfig
    from .extract import extract as extract_dataset  # noqa: F401
    from .predict import *  # noqa: F403
    from .predict.onnx_export import ExportConfig as ExportConfig
    from .predict.onnx_export import export_onnx as export_onnx
    from .report import ReportConfig as ReportConfig
    from .report import write_report as write_report
    from .train import TrainConfig as TrainConfig
    from .train import load_dataset as load_dataset
    from .train import train_heads as train_heads

_NAMES = {
    "DepthcalError": "errors.DepthcalError",
    "load": "predict.load",
    "Predictor": "predict.Predictor",
    "Prediction": "predict.Prediction",
    "point_cloud": "predict.point_cloud",
    "save": "predict.save",
    "Outputs": "predict.Outputs",
    "predict_files": "predict.predict_files",
    "PredictConfig": "predict.PredictConfig",
    "export_onnx": "predict.onnx_export.export_onnx",
    "ExportConfig": "predict.onnx_export.ExportConfig",
    "extract_dataset": "extract.extract",
    "ExtractConfig": "extract.ExtractConfig",
    "train_heads": "train.train_heads",
    "TrainConfig": "train.TrainConfig",
    "load_dataset": "train.load_dataset",
    "compare_heads": "evaluate.compare_heads",
    "CompareConfig": "evaluate.CompareConfig",
    "evaluate_heads": "evaluate.evaluate_heads",
    "EvaluateConfig": "evaluate.EvaluateConfig",
    "write_report": "report.write_report",
    "ReportConfig": "report.ReportConfig",
}
__all__ = list(_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _NAMES[name].rpartition(".")
    return getattr(importlib.import_module(f".{module}", __name__), attribute)


def __dir__() -> list[str]:
    return __all__
