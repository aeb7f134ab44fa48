"""What file and directory names state: a file's role, its preference among variants, and its frame."""

import re
from enum import Enum
from functools import lru_cache

from .paths import fold_case, split_member


class FileRole(Enum):
    """In order of precedence: `depth_mask` is a mask, and `depth_image` is depth."""

    MASK = "mask"
    CONFIDENCE = "confidence"
    DISPARITY = "disparity"
    DEPTH = "depth"
    IMAGE = "image"


_WORDS_BY_ROLE = {
    FileRole.MASK: "mask masks valid validity",
    FileRole.CONFIDENCE: "conf confidence confidences",
    FileRole.DISPARITY: "disp disps disparity disparities inverse inv",
    FileRole.DEPTH: "depth depths dep dpt",
    FileRole.IMAGE: "rgb rgbs bgr color colors colour colours image images img imgs photo photos tonemap gray grey",
}
_REGISTERED_WORDS = frozenset(["aligned", "align", "registered", "reg", "transformed", "proj", "projected"])
_QUALIFIERS = (
    "frame frames rgbd left wide map maps data sync to gt groundtruth meters metres mm raw rect rectified undistorted "
    "corrected filled lowres highres vga final geometry preview png jpg jpeg exr npy hdf5 16bit"
)
_PENALTIES = {"preview": 2, "lowres": 2, "vga": 1, "corrected": 1, "filled": 1, "gray": 3, "grey": 3, "tonemap": -1}
"""Among variants of one role, the lowest sum is used."""

_ROLES_BY_WORD = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words.split()}
_WORD = "|".join(sorted({*_ROLES_BY_WORD, *_REGISTERED_WORDS, *_QUALIFIERS.split()}, key=lambda w: (-len(w), w)))
_WORD_PATTERN = re.compile(_WORD)
_WORD_RUN = re.compile(rf"(?<![a-z])(?:{_WORD})(?:2(?=rgb|col|dep)|{_WORD})*(?![a-z])[-_. ]*")
_IMAGE_IN_DEPTH_VIEW = re.compile(r"(rgb|colou?r)[-_ ]?(aligned_)?(to|2)[-_ ]?depth")
_SUFFIX = re.compile(r"\.[a-z]\w{0,5}$")
_LEADING_ZEROS = re.compile(r"(?<!\d)(?<!\d\.)0+(?=\d)")


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a snake_case, camelCase or punctuated name."""
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def remove_role_words(name: str) -> str:
    """Return `name` in lower case, without the words that state a role or a variant."""
    return _WORD_RUN.sub("", fold_case(name)).strip("-_. ")


def get_frame_key(path: str) -> str:
    """Return what the names of one frame's files share: `frame-007.color.jpg` and `depth_7.png` both give `7`."""
    name = split_member(path)[1] or _SUFFIX.sub("", fold_case(path.replace("\\", "/").rpartition("/")[2]))
    return _LEADING_ZEROS.sub("", remove_role_words(name))


def get_name_pattern(name: str) -> str:
    """Return `name` with each number replaced by 0, which identifies the files of one stream."""
    return re.sub(r"(?<!hdf)\d+", "0", name)


@lru_cache(maxsize=4096)
def find_role_words(name: str) -> frozenset[str]:
    """Return the words of `name` that state a role or a variant."""
    return frozenset(word for run in _WORD_RUN.findall(fold_case(name)) for word in _WORD_PATTERN.findall(run))


def find_role(name: str) -> FileRole | None:
    """Return the role that a directory name, or a file name without its suffix, states."""
    if _IMAGE_IN_DEPTH_VIEW.search(name.lower()):
        return FileRole.IMAGE
    words = find_role_words(name)
    roles = {_ROLES_BY_WORD.get(word) for word in words} | {FileRole.IMAGE for word in words & {"left", "wide"}}
    return next((role for role in FileRole if role in roles), None)


def is_registered(name: str) -> bool:
    """Return whether `name` states that depth is registered to the colour camera."""
    return bool(find_role_words(name) & _REGISTERED_WORDS or re.search(r"(to|2)_?(rgb|colou?r)", name.lower()))


def get_variant_rank(name: str, role: FileRole) -> int:
    """Return the preference for the variant of `role` that `name` states. The lowest rank is used."""
    words = find_role_words(name)
    rank = sum(_PENALTIES.get(word, 0) for word in words)
    if role is FileRole.IMAGE:
        return rank + 4 * bool("depth" in words or words & _REGISTERED_WORDS)
    if role is FileRole.DEPTH and is_registered(name):
        return rank - 8
    is_visualization = role is FileRole.DEPTH and bool(words & {"color", "colour", "rgb"})
    return rank + 4 * is_visualization + ("raw" in words)
