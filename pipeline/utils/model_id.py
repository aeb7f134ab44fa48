"""The identity of a frozen model."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelId:
    """Identifies a frozen model, and the arguments that load it."""

    source: str
    """A hub id, a directory, a checkpoint or a built-in name."""
    fingerprint: str
    """A hash of the weights and the preprocessing. Two models are equal if and only if their fingerprints are."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The loader's keyword arguments, as JSON values."""

    def __str__(self) -> str:
        return f"{self.source} ({self.fingerprint[:8]})"
