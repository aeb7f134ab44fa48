"""An immutable sequence that keeps its items compressed, for frame lists of any length."""

import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, overload

BLOCK_LENGTH = 128


class PackedList[T](Sequence[T]):
    """Items stored as compressed blocks of `BLOCK_LENGTH`. Instances are thread-safe and picklable.

    Iteration and ascending index access decompress each block once. A slice is a tuple.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        """Consume `items` one block at a time, so that a generator is never held in memory."""
        self._blocks: list[bytes] = []
        self._length = 0
        self._last_block: tuple[int, tuple[T, ...]] = (-1, ())
        for block in batched(items, BLOCK_LENGTH):
            self._blocks.append(zlib.compress(pickle.dumps(block), 1))
            self._length += len(block)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for block_index in range(len(self._blocks)):
            yield from self._load_block(block_index)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[T, ...]: ...
    def __getitem__(self, index: int | slice) -> T | tuple[T, ...]:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(self._length)[index])
        block_index, offset = divmod(range(self._length)[index], BLOCK_LENGTH)
        return self._load_block(block_index)[offset]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedList | tuple | list):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"PackedList({self._length} items, starting with {self[:3]})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_block": (-1, ())}

    def _load_block(self, block_index: int) -> tuple[T, ...]:
        cached = self._last_block
        if cached[0] != block_index:
            cached = self._last_block = block_index, pickle.loads(zlib.decompress(self._blocks[block_index]))
        return cached[1]
