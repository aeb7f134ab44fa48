"""The small MATLAB files in which NYUv2 and SUN RGB-D publish their splits."""

import zlib
from pathlib import Path

import numpy as np

from ...errors import DepthcalError


def read_matlab_variable(path: Path, name: str) -> np.ndarray:
    """Return the variable `name` as a flat array."""
    from scipy.io.matlab import MatReadError, loadmat

    try:
        return np.ravel(loadmat(path, variable_names=[name], squeeze_me=True)[name])
    except (OSError, ValueError, KeyError, IndexError, NotImplementedError, MatReadError, zlib.error) as error:
        raise DepthcalError(
            f"{path} is corrupt or has no variable {name}. Download the official file again."
        ) from error
