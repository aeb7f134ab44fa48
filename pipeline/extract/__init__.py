"""Stage one: run the frozen models over a data set once, into the cache."""

from .config import ExtractConfig
from .pipeline import ExtractResult, extract
from .summary import SplitSummary

__all__ = ["ExtractConfig", "ExtractResult", "SplitSummary", "extract"]
