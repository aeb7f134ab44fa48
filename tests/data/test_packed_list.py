import pickle
import tracemalloc

import pytest

from depthcal.data import Camera, Frame, PackedList
from depthcal.data.packed_list import BLOCK_LENGTH


@pytest.mark.parametrize("length", [0, 1, BLOCK_LENGTH, 2 * BLOCK_LENGTH + 5])
def test_packed_list_behaves_as_a_tuple(length):
    expected = tuple(range(length))
    packed = pickle.loads(pickle.dumps(PackedList(iter(expected))))
    assert (len(packed), tuple(packed), packed == expected, packed == (*expected, 0)) == (length, expected, True, False)
    assert [packed[i] for i in range(-length, length)] == [*expected, *expected]
    assert (packed[3::50], packed[::-1]) == (expected[3::50], expected[::-1])
    with pytest.raises(IndexError):
        packed[length]


def test_peak_memory_is_under_100_bytes_per_frame():
    frames = (
        Frame(f"hall/rgb/{i:06d}.jpg", f"hall/depth/{i:06d}.png", "hall", Camera(500, 500), (f"Room number {i}.",))
        for i in range(10_000)
    )
    tracemalloc.start()
    try:
        packed = PackedList(frames)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * len(packed)
