"""The standard split lists: recognising one, and fetching it when the root has none."""

import hashlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..errors import DepthcalError
from .paths import fold_case, remove_suffix

BTS_LISTS = "https://raw.githubusercontent.com/cleinc/bts/5e3406b35d1497b2e55d2dd600524d1f4efacaed/train_test_inputs"


@dataclass(frozen=True)
class StandardList:
    """The size and identity of a published split."""

    count: int
    """Number of frames with ground truth."""
    digest: str | None = None
    """`hash_frame_names` of those frames, where the list is published."""
    file: str | None = None
    """The list's conventional file name."""
    sha256: str | None = None
    """The hash of that file in BTS's repository, if it is there."""

    def download_file(self) -> Path:
        """Download the list once, into the user's cache directory. DEPTHCAL_LISTS_URL names a mirror."""
        import pooch

        url = f"{os.environ.get('DEPTHCAL_LISTS_URL', BTS_LISTS).rstrip('/')}/{self.file}"
        pooch.get_logger().setLevel(logging.WARNING)
        try:
            directory, downloader = pooch.os_cache("depthcal") / "lists", pooch.HTTPDownloader(timeout=15)
            return Path(pooch.retrieve(url, f"sha256:{self.sha256}", self.file, directory, downloader=downloader))
        except (OSError, ValueError) as error:
            cause = "could not be downloaded" if isinstance(error, OSError) else "does not have the expected hash"
            raise DepthcalError(
                f"The root has no split list, and the standard one {cause}: {url}. "
                f"Put {self.file} in the root, or set --split-file."
            ) from error


def hash_frame_names(names: Iterable[str]) -> str:
    """Return a digest that is independent of order, letter case and suffix."""
    text = "\n".join(sorted(fold_case(remove_suffix(name)) for name in names))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
