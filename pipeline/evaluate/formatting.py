"""Plain-text tables of scores."""

from collections.abc import Mapping, Sequence

METRIC_HEADERS = {
    "abs_rel": "AbsRel",
    "rmse": "RMSE",
    "rmse_log": "RMSE log",
    "log10": "log10",
    "delta1": "delta1",
    "delta2": "delta2",
    "delta3": "delta3",
}
GROUND_TRUTH_NOTE = "* Fitted to each test image's ground truth."


def format_columns(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> str:
    """Return a table whose header is `rows[0]`. The leading text columns are left-aligned, the rest right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "   ".join(
            cell.ljust(width) if column < text_column_count else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    return "\n".join([lines[0], "-" * (sum(widths) + 3 * (len(widths) - 1)), *lines[1:]])


def format_interval(scores: Mapping[str, float]) -> list[str]:
    """Return the cells for coverage and width, which are empty for a method without prediction intervals."""
    return [f"{scores['coverage']:.1%}", f"{scores['width']:.2f}"] if "coverage" in scores else ["", ""]


def escape_name(name: str) -> str:
    """Escape the control characters that a file name may contain, so that it stays one cell in a terminal."""
    return name if name.isprintable() else ascii(name)[1:-1]
