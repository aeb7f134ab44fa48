"""Discovery of input photos and videos, and assignment of a distinct output stem to each."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from ..data.image_io import IMAGE_SUFFIXES, open_image
from ..errors import DepthcalError
from .output_files import SUFFIXES, list_owned_paths
from .video_io import VIDEO_SUFFIXES, is_video_file

_SINGLE_CHANNEL_MAP_WORDS = re.compile(
    r"depth|disparit|confidence|(?<![a-z])(conf|disp|mask|label|seg|segmentation|sparse|lidar)s?(?![a-z])"
)
_MAP_NAME = re.compile(
    r"(([\W\d_]|aligned|raw|lowres|highres|frame|image|map|vis|s)*(depth|disparity|confidence))"
    r"([\W\d_]|aligned|raw|frame|image|map|vis|s)*"
)
"""A directory name or file stem that denotes a map and nothing else, such as `depth_maps` or `frame-01.depth`."""

type SkippedFiles = dict[str, list[Path]]
"""Files in input directories that are not predicted, by the reason as a noun phrase."""


@dataclass(frozen=True)
class Input:
    """One photo or video."""

    path: Path
    """Absolute."""
    name: Path
    """The path relative to the input directory, or the file name if the file itself was given."""
    stem: Path
    """The path of its outputs, without a suffix."""

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(
    paths: str | Path | Sequence[str | Path], output_directory: Path, excluded_paths: Iterable[Path] = ()
) -> tuple[list[Input], SkippedFiles]:
    """List the given files, and the photos and videos under the given directories, each once and in order.

    No two inputs share an output path, even on a case-insensitive file system.

    Args:
        paths: Files and directories.
        output_directory: The parent of the output stems. It is not searched, unless it is one of `paths`.
        excluded_paths: Further files and subdirectories to leave out of the search.
    """
    roots = [Path(os.path.abspath(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    excluded = {path.resolve() for path in (output_directory, *excluded_paths)}
    names: dict[Path, Path] = {}
    skipped: SkippedFiles = defaultdict(list)
    for root in roots:
        if root.is_file():
            names.setdefault(root, Path(root.name))
        elif root.is_dir():
            for path in _walk_directory(root, set(excluded)):
                if reason := _get_skip_reason(path, path.relative_to(root)):
                    skipped[reason].append(path)
                else:
                    names.setdefault(path, path.relative_to(root))
        else:
            raise DepthcalError(f"There is no file or directory {root}.")
    skipped = {reason: files for reason, found in skipped.items() if (files := sorted(set(found) - names.keys()))}
    if not names:
        note = f" Skipped {format_skipped_files(skipped)}." if skipped else ""
        raise DepthcalError(
            f"Found no photo or video in {', '.join(map(str, roots))}.{note} "
            f"Supported suffixes: {' '.join(sorted({*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}))}"
        )
    output_names = list(names.values())
    if len(set(output_names)) < len(output_names):
        common_directory = os.path.commonpath([path.parent for path in names])
        output_names = [path.relative_to(common_directory) for path in names]
    stems = (output_directory / stem for stem in _assign_stems(output_names))
    return [Input(path, name, stem) for (path, name), stem in zip(names.items(), stems, strict=True)], skipped


def format_skipped_files(skipped: SkippedFiles) -> str:
    """Return the count and one example for each reason."""
    return "; ".join(f"{len(files)} {reason}, such as {files[0]}" for reason, files in skipped.items())


def _walk_directory(directory: Path, excluded: set[Path]) -> Iterator[Path]:
    """Yield the files and the unreadable directories, without hidden files, earlier outputs and `excluded`."""
    excluded.add(directory.resolve())  # stops symbolic link cycles
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.resolve() in excluded or _is_output(path):
            continue
        if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            yield from _walk_directory(path, excluded)
        else:
            yield path


def _is_output(path: Path) -> bool:
    stems = [path.name.removesuffix(suffix) for suffix in SUFFIXES.values() if path.name.endswith(suffix)]
    return any(path in list_owned_paths(path.with_name(stem)) for stem in stems)


def _get_skip_reason(path: Path, name: Path) -> str | None:
    """Return why `path`, whose path from the input directory is `name`, is not predicted. None if it is."""
    if path.is_dir():
        return "unreadable directories"
    is_special_file = path.exists() and not path.is_file()
    if is_special_file or not (path.suffix.lower() in IMAGE_SUFFIXES or is_video_file(path)):
        return "file(s) of an unsupported type"
    return "depth, confidence or mask map(s)" if _is_auxiliary_map(path, name) else None


def _is_auxiliary_map(path: Path, name: Path) -> bool:
    """Recognize the maps that scans and data sets store beside the colour images."""
    parts = [part.lower() for part in name.with_suffix("").parts]
    if any(_MAP_NAME.fullmatch(part) for part in parts):
        return True
    if not _SINGLE_CHANNEL_MAP_WORDS.search("/".join(parts)):
        return False
    try:
        with open_image(path) as image:
            return len(image.getbands()) == 1 and image.format != "JPEG"
    except DepthcalError:
        return False


def _assign_stems(names: list[Path]) -> Iterator[Path]:
    """Yield each name without its suffix; with it where outputs would collide; and numbered if they still would."""

    def list_output_names(stem: Path) -> set[str]:
        return {f"{stem}{suffix}".casefold() for suffix in SUFFIXES.values()}

    request_counts = Counter(output for name in names for output in list_output_names(name.with_suffix("")))
    assigned: set[str] = set()
    for name in names:
        is_unique = all(request_counts[output] == 1 for output in list_output_names(name.with_suffix("")))
        numbered = (name.with_name(f"{name.name}~{number}") for number in count(2))
        candidates = chain([name.with_suffix("") if is_unique else name], numbered)
        stem = next(stem for stem in candidates if assigned.isdisjoint(list_output_names(stem)))
        assigned |= list_output_names(stem)
        yield stem
