"""Random images for the tests of the kernels, the oracle and the sketch."""

import numpy as np
from hypothesis import strategies as st

DTYPES = [(np.float16, np.uint16), (np.float16, np.float32), (np.float32, np.uint16), (np.float32, np.float32)]
seeds = st.integers(0, 2**32 - 1)
densities = st.sampled_from([1.0, 0.9, 0.05, 0.0])


def create_image(seed, size, density=0.9, dtypes=DTYPES[0], per_metre=1000.0):
    """Flat Y and ground truth from 0.5 to 60 m, which alpha = 0.2 and beta = 0.01 fit to about 30%."""
    rng = np.random.default_rng(seed)
    metres = np.exp(rng.uniform(np.log(0.5), np.log(60), size))
    y = (np.exp(rng.normal(0, 0.3, size)) / metres - 0.01) / 0.2
    return y.astype(dtypes[0]), (metres * per_metre * (rng.random(size) < density)).astype(dtypes[1])


def build_image_strategy(max_size):
    return st.builds(create_image, seeds, st.integers(0, max_size), densities, st.sampled_from(DTYPES))
