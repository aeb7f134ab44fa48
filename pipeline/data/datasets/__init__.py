"""One file per data set. To add one, subclass `Dataset` and register it here."""

from .base import Dataset
from .custom import CustomDataset
from .ddad import Ddad
from .kitti import Kitti
from .nyu import Nyu
from .sunrgbd import SunRgbd

DATASETS: dict[str, Dataset] = {
    "nyu": Nyu(),
    "kitti": Kitti(),
    "sunrgbd": SunRgbd(),
    "ddad": Ddad(),
}


def get_dataset(name: str) -> Dataset:
    """Return the reader for `name`. Any name that is not in `DATASETS` is a custom data set."""
    return DATASETS.get(name) or CustomDataset()
