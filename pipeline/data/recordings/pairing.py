"""The pairing of the colour and depth files of one recording, and the report of frames without a partner."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...errors import DepthcalError
from ..file_names import remove_role_words
from ..manifest import Row
from ..paths import remove_suffix
from ..types import Frame
from .timestamps import pair_by_time, parse_timestamp

log = logging.getLogger(__name__)

MIN_PAIRED_FRACTION = 0.5
"""If less of the shorter stream is paired, the pairing is wrong and frames were not just dropped."""


def pair_files(images: Mapping[str, str], depths: Mapping[str, str]) -> dict[str, str]:
    """Map image keys to depth keys, given paths by frame key: by equal keys, and then by the nearest timestamp."""
    pairs = {key: key for key in images if key in depths}
    shorter_length = min(len(images), len(depths))
    if len(pairs) == shorter_length:
        return pairs
    has_matching_names = len(pairs) >= MIN_PAIRED_FRACTION * shorter_length
    image_series, depth_series = _group_timestamps(images), _group_timestamps(depths)
    for (series, in_seconds), image_times in image_series.items():
        if (depth_times := depth_series.get((series, in_seconds))) and (in_seconds or not has_matching_names):
            image_keys, depth_keys = list(image_times), list(depth_times)
            for i, j in pair_by_time(list(image_times.values()), list(depth_times.values()), in_seconds=in_seconds):
                if image_keys[i] not in depths and depth_keys[j] not in images:
                    pairs[image_keys[i]] = depth_keys[j]
    return pairs


def make_skipped_rows(root: Path, pair_count: int, images: Sequence[str], depths: Sequence[str]) -> Iterator[Row]:
    """Yield a row without depth for each frame that has no partner, given the unpaired `images` and `depths`.

    Raises:
        DepthcalError: Fewer than `MIN_PAIRED_FRACTION` of the frames are paired.
    """
    shorter_length = pair_count + min(len(images), len(depths))
    if pair_count < MIN_PAIRED_FRACTION * shorter_length:
        raise DepthcalError(
            f"Only {pair_count:,} of {shorter_length:,} frames pair by name or timestamp: {root / images[0]} has no "
            f"depth, and {root / depths[0]} has no image. List the pairs in a manifest or in associations.txt."
        )
    if skipped := images if len(images) >= len(depths) else depths:
        message = "Skipping %d of %d frames that have no %s, such as %s."
        missing = "depth" if skipped is images else "image"
        log.warning(message, len(skipped), pair_count + len(skipped), missing, root / skipped[0])
    for path in skipped:
        yield Row(path, Frame(path, ""))


def _group_timestamps(paths: Mapping[str, str]) -> dict[tuple[str, bool], dict[str, float]]:
    """Return the time of each frame key, by series and by whether the time is in seconds."""
    times: dict[tuple[str, bool], dict[str, float]] = defaultdict(dict)
    for key, path in paths.items():
        if timestamp := parse_timestamp(remove_role_words(remove_suffix(path).rpartition("/")[2])):
            times[timestamp.series, timestamp.is_in_seconds][key] = timestamp.value
    return times
