"""The classification of a directory's files into streams of colour, depth and mask files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ..depth_io import DEPTH_SUFFIXES, FLOAT_SUFFIXES
from ..file_names import FileRole, find_role, find_role_words, get_name_pattern, get_variant_rank, remove_role_words
from ..image_io import IMAGE_SUFFIXES
from ..paths import FileTree, fold_case, get_suffix, remove_suffix
from .video import VIDEO_SUFFIXES

_SUFFIXES = frozenset((*IMAGE_SUFFIXES, *DEPTH_SUFFIXES, *VIDEO_SUFFIXES))
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_HYPERSIM_FORMAT_WORDS = frozenset(("preview", "hdf5"))
_VISUALIZATION = re.compile(r"(?<![a-z])(vis|viz|visuali[sz]\w+|colou?ri[sz]ed|colou?red|jet|turbo|thumb\w*)(?![a-z])")


@dataclass
class FileStream:
    """The files of one directory that have the same role words and suffix."""

    directory: str
    names: list[str]
    role: FileRole
    rank: int
    """Among the streams of one role in a recording, those of the lowest rank are used."""
    recording: str
    """The directory without role words: `hall/cam1` for both `hall/rgb_cam1` and `hall/depth_cam1`."""
    parent: str
    """The directory without the component that states the role: `hall` for `hall/zed_depth`."""
    words: frozenset[str]
    has_named_role: bool
    """False if the role is inferred from the suffix."""
    has_role_directory: bool
    """Whether a directory is named only after the role, as `rgb` is."""

    @property
    def first_path(self) -> str:
        return posixpath.join(self.directory, self.names[0])

    @property
    def is_video(self) -> bool:
        return get_suffix(self.names[0]) in VIDEO_SUFFIXES


def find_streams(tree: FileTree, directory: str) -> Iterator[FileStream]:
    """Yield the streams of the files that are directly in `directory`."""
    groups: dict[tuple[FileRole | None, frozenset[str], str], list[str]] = defaultdict(list)
    keys_by_pattern: dict[str, tuple[FileRole | None, frozenset[str], str]] = {}
    for name in tree.list_names(directory):
        if (pattern := get_name_pattern(name)) not in keys_by_pattern:
            stem = remove_suffix(name)
            keys_by_pattern[pattern] = find_role(stem), find_role_words(stem), get_suffix(name)
        if (key := keys_by_pattern[pattern])[2] in _SUFFIXES:
            groups[key].append(name)
    components = directory.split("/")
    index = _find_role_component(tree, components)
    label = "" if index is None else components[index]
    residue = remove_role_words(label)
    tail = [] if index is None else components[index + 1 :]
    variant = " ".join([label, *(part for part in tail if not remove_role_words(part))])
    tail = [part for part in tail if remove_role_words(part)]
    has_role_directory = index is not None and not residue.strip("0123456789")
    has_only_raster_pairs = not any(role or suffix in FLOAT_SUFFIXES for role, _, suffix in groups) and any(
        suffix in _JPEG_SUFFIXES for _, _, suffix in groups
    )
    for (name_role, words, suffix), names in groups.items():
        role = _resolve_role(find_role(label), name_role, has_role_directory)
        is_implicit = role is None
        if role is None:  # 0001.jpg beside 0001.npy or 0001.png
            is_depth = suffix in FLOAT_SUFFIXES or (has_only_raster_pairs and suffix in DEPTH_SUFFIXES)
            role = FileRole.DEPTH if is_depth else FileRole.IMAGE
        if role is FileRole.IMAGE and (suffix in FLOAT_SUFFIXES or "preview" in words):
            continue
        if role is not FileRole.IMAGE and (suffix in VIDEO_SUFFIXES or _VISUALIZATION.search(variant.lower())):
            continue
        rank = get_variant_rank(f"{variant} {remove_suffix(names[0])}", role) + is_implicit
        head = components[:index]
        yield FileStream(
            directory=directory,
            names=names,
            role=role,
            rank=rank,
            recording=fold_case("/".join(filter(None, [*head, residue, *tail]))),
            parent=fold_case("/".join(filter(None, [*head, *tail]))),
            words=words | find_role_words(variant),
            has_named_role=not is_implicit,
            has_role_directory=has_role_directory,
        )


def _find_role_component(tree: FileTree, components: list[str]) -> int | None:
    """Return the index of the innermost directory that states a role."""
    indices = [
        index
        for index in reversed(range(len(components)))
        if find_role(components[index]) or find_role_words(components[index]) & _HYPERSIM_FORMAT_WORDS
    ]
    for index in list(indices):
        if components[index].lower() == "valid":  # masks if it is beside depth/, else the validation split
            siblings = tree.list_directories("/".join(components[:index]))
            if not any(find_role(posixpath.basename(sibling)) is FileRole.DEPTH for sibling in siblings):
                indices.remove(index)
    weak_words = {"left", "wide"}  # depth/left/ holds depth
    strong = [index for index in indices if not find_role_words(components[index]) <= weak_words]
    return next(iter(strong or indices), None)


def _resolve_role(
    directory_role: FileRole | None, name_role: FileRole | None, is_role_directory: bool
) -> FileRole | None:
    """A file name has priority, except that `depth/image_1.png` is depth and `mask/depth_1.png` is a mask."""
    if directory_role and name_role and is_role_directory:
        return min(directory_role, name_role, key=list(FileRole).index)
    return name_role or directory_role
