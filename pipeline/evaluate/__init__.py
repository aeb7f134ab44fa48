"""The `evaluate` and `compare` stages."""

from .comparison import CompareConfig, Comparison, compare_heads
from .pipeline import EvaluateConfig, evaluate_heads
from .result import EvaluationResult
from .scoring import predict_calibrations, score_split
from .split_selection import open_test_split

__all__ = [
    "CompareConfig",
    "Comparison",
    "EvaluateConfig",
    "EvaluationResult",
    "compare_heads",
    "evaluate_heads",
    "open_test_split",
    "predict_calibrations",
    "score_split",
]
