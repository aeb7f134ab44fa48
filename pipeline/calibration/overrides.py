"""Recipe overrides: parse `FIELD=VALUE` arguments, and expand lists of values into a grid of recipes."""

import itertools
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, get_origin

from ..errors import DepthcalError
from .recipes import Recipe, apply_overrides, get_field_type

MAX_GRID_SIZE = 256
_CONSTANTS = {"true": True, "false": False, "none": None}


def parse_overrides(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Parse arguments such as "width=64,128" and "features=fusion+hidden" into each field's list of values."""
    overrides: dict[str, list[Any]] = {}
    for assignment in assignments:
        name, separator, values = assignment.partition("=")
        if not separator:
            raise DepthcalError(f"--set takes FIELD=VALUE, such as width=64; got {assignment!r}.")
        name = name.strip().replace("-", "_")
        overrides.setdefault(name, []).extend(_parse_value(name, value.strip()) for value in values.split(","))
    return overrides


def _parse_value(name: str, text: str) -> Any:
    """Convert `text` by its syntax alone. `Recipe` validates the result."""
    if get_origin(get_field_type(name)) is tuple:
        return tuple(part.strip() for part in text.split("+"))
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(text)
    return _CONSTANTS.get(text.lower(), text)


def expand_grid(recipe: Recipe, overrides: Mapping[str, Any]) -> dict[Recipe, dict[str, Any]]:
    """Return each distinct recipe in the Cartesian product of `overrides`, with the values that produced it.

    An override is one value, or a list or tuple of candidates. For `features`, a sequence of names is one value.
    """
    candidates = {name: _list_candidates(name, value) for name, value in overrides.items()}
    if (size := math.prod(map(len, candidates.values()))) > MAX_GRID_SIZE:
        raise DepthcalError(f"The overrides give {size} combinations; the limit is {MAX_GRID_SIZE}. List fewer values.")
    grid = {}
    for values in itertools.product(*candidates.values()):
        candidate = apply_overrides(recipe, dict(zip(candidates, values, strict=True)))
        grid[candidate] = {name: getattr(candidate, "first_rate" if name == "lr" else name) for name in candidates}
    return grid


def _list_candidates(name: str, value: Any) -> list[Any]:
    is_tuple_field = get_origin(get_field_type(name)) is tuple
    if not isinstance(value, list | tuple) or (is_tuple_field and all(isinstance(item, str) for item in value)):
        return [value]
    if not value:
        raise DepthcalError(f"The list of values for {name} is empty. Give at least one.")
    return list(value)
