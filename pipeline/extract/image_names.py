"""Match images to the files or archive keys that users named after them."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ..data import Split, get_output_name
from ..data.image_io import IMAGE_SUFFIXES
from ..errors import DepthcalError

_MAX_TRAILING_COMPONENTS = 6


def list_files(directory: Path, suffixes: Sequence[str]) -> list[str]:
    """Return the relative paths of the files with these suffixes, in the order of `suffixes`."""
    paths = [
        Path(parent, name).relative_to(directory).as_posix()
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
        if not name.startswith(".") and posixpath.splitext(name)[1].lower() in suffixes
    ]
    return sorted(paths, key=lambda path: (suffixes.index(posixpath.splitext(path)[1].lower()), path))


def match_image_names(
    splits: Sequence[Split], names: Iterable[str], suffixes: Sequence[str], source: Path
) -> list[list[str]]:
    """Return, for each split, the item of `names` that belongs to each frame.

    A name is the image's path relative to the root (optionally after the data set's name), its absolute path, or its
    last components. Image suffixes and `suffixes` are ignored. One convention must fit all frames, and of equivalent
    names the first is used.

    Raises:
        DepthcalError: `source` has no name for some frame, or one name fits two frames.
    """
    all_suffixes = {*IMAGE_SUFFIXES, *suffixes}

    def normalize_name(name: str) -> str:
        stem = posixpath.normpath(name.replace("\\", "/"))
        while posixpath.splitext(stem)[1].lower() in all_suffixes:
            stem = posixpath.splitext(stem)[0]
        return stem

    names_by_stem: dict[str, str] = {}
    for name in names:
        names_by_stem.setdefault(normalize_name(name), name)
    images = [[frame.image for frame in split.frames] for split in splits]
    all_images = list(chain.from_iterable(images))
    missing = all_images
    for convention in _iterate_conventions(splits[0]):
        matches = {image: names_by_stem.get(normalize_name(convention(image)), "") for image in all_images}
        if not (unmatched := [image for image, name in matches.items() if not name]):
            _check_distinct(matches, source)
            return [[matches[image] for image in split_images] for split_images in images]
        missing = min(missing, unmatched, key=len)
    raise DepthcalError(
        f"{source} has no entry for {len(missing):,} of {len(all_images):,} images, such as {', '.join(missing[:3])}. "
        f"Name each entry after its image's path relative to {splits[0].root}, as in {get_output_name(missing[0])}."
    )


def _iterate_conventions(split: Split) -> Iterator[Callable[[str], str]]:
    yield lambda image: f"{split.dataset}/{image}"
    yield lambda image: image
    yield lambda image: (split.root / image).as_posix()
    yield lambda image: str(get_output_name(image))
    for count in range(_MAX_TRAILING_COMPONENTS, 0, -1):
        yield lambda image, count=count: "/".join((split.root / image).parts[-count:])  # type: ignore[misc]


def _check_distinct(matches: dict[str, str], source: Path) -> None:
    images_by_name: dict[str, str] = {}
    for image, name in matches.items():
        if (other := images_by_name.setdefault(name, image)) != image:
            raise DepthcalError(
                f"{name} in {source} matches both {other} and {image}. "
                "Name each entry after its image's whole path relative to the data set's root."
            )
