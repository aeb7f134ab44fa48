"""`load_dataset`: item contents, batching, and worker processes."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from depthcal import DepthcalError
from depthcal.calibration.losses import compute_depth_loss
from depthcal.store import Cache
from depthcal.train import load_dataset
from tests import generated


@pytest.fixture(scope="module")
def mixed_cache(tmp_path_factory):
    """A cache whose one split has images of two sizes."""
    path = tmp_path_factory.mktemp("mixed")
    generate_frames, sizes = generated._generate_frames, iter([(40, 48), (36, 20)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generated, "SHARD_FRAMES", 6)
        patch.setattr(generated, "_generate_frames", lambda *args: generate_frames(*args[:4], next(sizes), *args[5:]))
        generated.generate_cache(path, 12, dataset="own", split="test")
    return path


def open_split(path, split):
    cache = Cache(path)
    return cache.open(next(entry for entry in cache.list_entries() if entry.split == split))


def test_items_match_cached_arrays(mixed_cache):
    split, dataset = open_split(mixed_cache, "test"), load_dataset("own", "test", mixed_cache)
    (batch,) = DataLoader(dataset, batch_size=12)
    rows, offsets = split.get_caption_rows()
    assert len(np.unique(split.sizes, axis=0)) == 2
    assert batch["index"].tolist() == list(range(12)) and len(list(dataset)) == 12
    np.testing.assert_array_equal(batch["features"]["hidden"], split.read_features("hidden"))
    np.testing.assert_array_equal(batch["text"], split.read_embeddings()[rows[offsets[:-1]]])
    np.testing.assert_array_equal(batch["focal"], split.relative_focals)
    np.testing.assert_allclose(batch["oracle"], split.oracle, rtol=1e-6)
    np.testing.assert_array_equal([batch["y"], batch["depth"], batch["weight"]], split.read_sketches())


def test_exact_loss_on_mixed_sizes_matches_equation_11(mixed_cache):
    split, dataset = open_split(mixed_cache, "test"), load_dataset("own", "test", mixed_cache, pixels="exact")
    alpha, beta = torch.full((12,), 0.1, requires_grad=True), torch.full((12,), 0.2)
    expected = []
    for index in range(12):
        y, depth = split.read_maps(index)
        valid = depth.values > 0
        error = 1 / (0.1 * y[valid].astype(float) + 0.2) - depth.values[valid] / depth.per_metre
        expected.append(np.abs(error).mean())
    unpickled = pickle.loads(pickle.dumps(dataset))
    for (batch,) in DataLoader(unpickled, batch_size=12), dataset.create_loader(12, shuffle=False):
        fused = compute_depth_loss(alpha, beta, batch)
        plain = (batch["weight"] * (1 / (alpha[:, None] * batch["y"] + 0.2) - batch["depth"]).abs()).sum(1)
        np.testing.assert_allclose(fused.detach(), expected, rtol=1e-4)
        gradients = (torch.autograd.grad(loss.sum(), alpha) for loss in (fused, plain))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_loader_shuffles_frames_and_samples_captions_by_seed(trained):
    dataset = load_dataset("own", cache=trained.path)
    loader = dataset.create_loader(200, seed=1)
    (first,), (second,), (repeated,) = loader, loader, dataset.create_loader(200, seed=1)
    assert sorted(first["index"].tolist()) == list(range(163))
    assert torch.equal(first["text"], repeated["text"]) and not torch.equal(first["index"], second["index"])
    assert len({tuple(dataset[0]["text"].tolist()) for _ in range(60)}) == 3


def test_split_validation_is_disjoint_or_uses_val_split(cache):
    training, validation = load_dataset("own", cache=cache).split_validation()
    assert len(validation) and sorted(int(item["index"]) for item in training + validation) == list(range(163))
    generated.generate_cache(cache, 5, dataset="own", split="val")
    dataset = load_dataset("own", cache=cache)
    training, validation = dataset.split_validation()
    assert len(dataset) == len(training) == 163 and [int(item["index"]) for item in validation] == list(range(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "val"}, "no val split of own.*depthcal extract"),
        ({"pixels": "full"}, "sketch, exact"),
        ({"features": "hidden"}, "features must be"),
        ({"features": ["clip"]}, "clip"),
    ],
)
def test_invalid_arguments_are_refused(trained, options, message):
    with pytest.raises(DepthcalError, match=message):
        load_dataset("own", cache=trained.path, **options)


@pytest.mark.integration
@pytest.mark.parametrize(("context", "pixels"), [("fork", "sketch"), ("forkserver", "sketch"), ("spawn", "exact")])
def test_workers_return_same_batches(mixed_cache, context, pixels):
    dataset = load_dataset("own", "test", mixed_cache, pixels=pixels)
    actual = list(DataLoader(dataset, batch_size=5, num_workers=1, multiprocessing_context=context))
    torch.testing.assert_close(actual, list(DataLoader(dataset, batch_size=5)), rtol=0, atol=0)
