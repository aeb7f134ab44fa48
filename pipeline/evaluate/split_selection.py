"""Select the heads and the cached test splits to evaluate."""

import logging
import shlex

from ..errors import DepthcalError
from ..heads import Heads
from ..store import Cache, CachedSplit, Entry
from ..store.index import format_model_options

log = logging.getLogger(__name__)


def create_no_heads_error(cache: Cache) -> DepthcalError:
    command = shlex.join(["depthcal", "train-heads", "--cache", cache.url])
    return DepthcalError(f"The cache has no usable heads. Train them with `{command}`, or name heads to evaluate.")


def open_test_split(cache: Cache, heads: Heads, dataset: str) -> CachedSplit:
    """Open the test split of `dataset` that the frozen models of `heads` extracted."""
    entries = [entry for entry in _list_test_entries(cache) if entry.dataset == dataset]
    backbone = heads.get_backbone(dataset)
    if compatible := [entry for entry in entries if not heads.find_mismatch(entry.backbone, entry.text, dataset)]:
        return cache.open(max(compatible, key=lambda entry: entry.backbone.fingerprint == backbone.fingerprint))
    options = "--dataset", dataset, "--split", "test", *format_model_options(backbone, heads.text), "--cache", cache.url
    command = shlex.join(["depthcal", "extract", *options])
    if not entries:
        raise DepthcalError(f"The cache has no test split of {dataset}. Create it with `{command}`.")
    reason = heads.find_mismatch(entries[0].backbone, entries[0].text, dataset)
    raise DepthcalError(
        f"The heads {heads.name} were trained with {reason}, which {dataset} was extracted with. "
        f"Train new heads, or run `{command}`."
    )


def list_test_datasets(cache: Cache) -> list[str]:
    """Return the names of the data sets with a cached test split."""
    return sorted({entry.dataset for entry in _list_test_entries(cache)})


def list_compatible_datasets(cache: Cache, heads: Heads) -> list[str]:
    """Return the data sets with a test split for `heads`; if there are none, one for `open_test_split` to reject."""
    entries = _list_test_entries(cache)
    cached = {entry.dataset for entry in entries}
    compatible = {
        entry.dataset for entry in entries if not heads.find_mismatch(entry.backbone, entry.text, entry.dataset)
    }
    if compatible and compatible != cached:
        log.warning("Skipped, because other frozen models extracted them: %s.", ", ".join(sorted(cached - compatible)))
    return sorted(compatible) or [min(cached or heads.datasets)]


def _list_test_entries(cache: Cache) -> list[Entry]:
    return [entry for entry in cache.list_entries() if entry.split == "test"]
