"""The `recording` topic on every frame of the bag."""

from collections.abc import Iterator

from ..measurement import Context, Measurement
from .recording import measure_commands, write_recording


def measure_topic(context: Context) -> Iterator[Measurement]:
    yield measure_commands(*write_recording(context), ("--views", 0))
