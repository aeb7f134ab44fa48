"""The `report` stage: the paper's tables and figures from a cache."""

from .pipeline import ReportConfig, write_report

__all__ = ["ReportConfig", "write_report"]
