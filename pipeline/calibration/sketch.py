"""The sketch: 1,024 weighted pixels that approximate a whole image in the depth loss."""

import numpy as np

BANDS = 32
SKETCH_CELLS = BANDS * BANDS


def make_sketch(y: np.ndarray, depth: np.ndarray, per_metre: float) -> np.ndarray:
    """Summarise an image as float32 (3, 1024): each cell's mean Y, mean depth in metres and share of the pixels.

    The valid pixels are cut into 32 equal-count bands of Y, and each band into 32 quantiles of depth. With fewer than
    1,024, each pixel is a cell and the remaining cells are 0. The order of the pixels does not matter.
    `y` is float16 or float32, and `depth` uint16 or float32 in units of 1 / `per_metre` metres, 0 where there is none.
    """
    valid = depth > 0
    y, depth = y[valid], depth[valid]
    n = len(y)
    sketch = np.zeros((3, SKETCH_CELLS), np.float32)
    cells = min(n, SKETCH_CELLS)
    if n:
        edges = np.arange(cells + 1) * n // cells
        sizes = np.diff(edges)
        y, depth = _sort_into_bands(y, depth, edges[BANDS:-1:BANDS])
        sketch[0, :cells] = np.add.reduceat(y, edges[:-1], dtype=np.float64) / sizes
        sketch[1, :cells] = np.add.reduceat(depth, edges[:-1], dtype=np.float64) / sizes / per_metre
        sketch[2, :cells] = sizes / n
    return sketch


def _sort_into_bands(y: np.ndarray, depth: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order the pixels by Y, then by depth between the `cuts`.

    Each pixel is packed into one integer, because NumPy sorts integers many times faster than it computes an argsort.
    """
    if y.itemsize != 2 or depth.itemsize != 2:
        y, depth = y.astype(np.float32), depth.astype(np.float32)
    size = y.itemsize
    value_dtype, key_dtype, bits = f"u{size}", f"u{2 * size}", 8 * size

    def convert_sort_key(signed: np.ndarray) -> np.ndarray:
        """Turn a float's bits into a signed integer that sorts as the float does, or back."""
        return signed ^ ((signed >> (bits - 1)) & np.iinfo(signed.dtype).max)

    keys = convert_sort_key(y.view(f"i{size}")).astype(key_dtype) << bits | depth.view(value_dtype)
    keys.view(f"i{2 * size}").sort()
    keys = keys << bits | keys >> bits
    for band in np.split(keys, cuts):
        band.sort()
    return convert_sort_key(keys.astype(f"i{size}")).view(y.dtype), (keys >> bits).astype(value_dtype).view(depth.dtype)
