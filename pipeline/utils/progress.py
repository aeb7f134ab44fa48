"""The progress callback."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (label, completed count, total count)."""


def ignore_progress(label: str, done: int, total: int) -> None:
    """Discard a progress update."""
