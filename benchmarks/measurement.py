"""The input and the output of a benchmark topic."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Context:
    directory: Path
    """An empty temporary directory."""
    device: str = "cpu"
    smoke: bool = False
    """Use tiny sizes, to check that the topic runs. The timings are then meaningless."""

    def select_size[Value](self, full: Value, smoke: Value) -> Value:
        return smoke if self.smoke else full


@dataclass(frozen=True)
class Measurement:
    """One row of the results. Omit the fields that do not apply."""

    work: str
    seconds: float | None = None
    peer: str = ""
    peer_seconds: float | None = None
    required: float | None = None
    """The minimum speedup over the peer."""
    aim: float | None = None
    passed: bool | None = None
    """Whether a requirement other than a speedup holds. `note` states it."""
    peak_mb: float | None = None
    limit_fraction: float | None = None
    """The achieved rate divided by the hardware's measured `limit`."""
    limit: str = ""
    note: str = ""

    @property
    def speedup(self) -> float | None:
        return self.peer_seconds / self.seconds if self.peer_seconds and self.seconds else None

    @property
    def status(self) -> str:
        """One of "missed", "met" and "aim met", or "" for a row with no requirement."""
        speedup = self.speedup or 0
        if self.passed is False or speedup < (self.required or 0):
            return "missed"
        if self.aim is not None and speedup >= self.aim:
            return "aim met"
        return "met" if self.passed or self.required is not None else ""
