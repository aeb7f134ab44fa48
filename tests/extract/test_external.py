"""Relative depth and features that were computed outside depthcal."""

import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from depthcal.errors import DepthcalError
from depthcal.extract import extract
from depthcal.store import Cache, verify_cache
from tests.extract.helpers import count_new_rows, format_arguments, generate_frame, get_frame_path, run_cli, write_frame
from tests.extract.stubs import StubBackbone
from tests.store.helpers import flip_bit, open_splits

SEEDS = {f"train/rgb/{i:04d}.png": i for i in range(20)} | {f"test/rgb/{i:04d}.png": 100 + i for i in range(4)}


@pytest.fixture
def forbid_backbone(monkeypatch):
    monkeypatch.setattr(StubBackbone, "__init__", lambda *_, **__: pytest.fail("the backbone was loaded"))


def compute_external_map(seed, size=(36, 48)):
    """Return a map that decreases with depth, and is not affine in the backbone's Y."""
    return (1000 / generate_frame(seed, size)[1]) ** 2


def write_maps(directory, transform=lambda values, seed: values, size=(36, 48)):
    for image, seed in SEEDS.items():
        (path := directory / image).parent.mkdir(parents=True, exist_ok=True)
        np.save(path.with_suffix(".npy"), transform(compute_external_map(seed, size), seed))
    return directory


def open_external(config, split="train"):
    cache = Cache(config.cache)
    entries = [e for e in cache.list_entries() if e.split == split and "relative_depth" in e.backbone.settings]
    split = cache.open(max(entries, key=lambda entry: entry.written))
    return split, cache.open_views(split)


def test_external_maps_replace_y_without_running_the_backbone(cached_config, expected, forbid_backbone, tmp_path):
    directory = write_maps(tmp_path / "maps", lambda values, seed: values * 10.0 ** (seed % 9) - seed)
    assert count_new_rows(cached_config, relative_depth=directory) == (24, 20, 0)
    (split, views), i = open_external(cached_config), 7
    backbone_y, external = expected["train"]["y"][i].astype(float), compute_external_map(i)
    standardized = (external - external.mean()) / external.std()
    np.testing.assert_allclose(split.read_maps(i)[0], standardized * backbone_y.std() + backbone_y.mean(), rtol=1e-3)
    for i in range(20):
        crop = compute_external_map(i)[views.get_view(i).box.slices].ravel()
        assert np.corrcoef(views.read_training_pixels(i)[0], crop)[0, 1] > 0.9999
    np.testing.assert_array_equal(split.read_features("pyramid"), expected["train"]["features"]["pyramid"])
    np.testing.assert_array_equal(views.read_features("pyramid"), expected["train views"]["features"]["pyramid"])
    assert len({entry.backbone.fingerprint for entry in Cache(cached_config.cache).list_entries()}) == 2
    assert (
        "nothing to compute" in run_cli(*shlex.split(split.entry.format_command(str(cached_config.cache)))[1:]).stdout
    )
    assert not verify_cache(cached_config.cache).errors


def test_the_name_identifies_the_maps_and_their_contents_identify_the_rows(config, tmp_path):
    config, directory = replace(config, views=0), write_maps(tmp_path / "a")
    unnamed, named = (extract(replace(config, relative_depth=value)) for value in (directory, f"model={directory}"))
    assert unnamed.backbone.fingerprint != named.backbone.fingerprint
    directory = shutil.move(directory, tmp_path / "b")
    config = replace(config, relative_depth=f"model={directory}", backbone=None)
    assert count_new_rows(config) == (0, 0, 0)
    write_maps(tmp_path / "b", lambda values, seed: values**3)
    assert count_new_rows(config) == (24, 0, 0)
    assert open_external(config)[0].entry.ground_truth_changed > 0


@pytest.mark.parametrize(("suffix", "size"), [(".npy", (90, 90)), (".png", (18, 24)), (".png.tiff", (72, 96))])
def test_maps_may_have_any_resolution_and_format(cached_config, tmp_path, suffix, size):
    for i in range(4):
        values, path = compute_external_map(100 + i, size), tmp_path / "maps" / f"{i:04d}{suffix}"
        path.parent.mkdir(exist_ok=True)
        if suffix == ".npy":
            np.save(path, np.where(np.arange(values.size).reshape(size), values, np.inf)[None])
            Image.new("RGB", size, "red").save(path.with_suffix(".png"))  # a preview
        else:
            Image.fromarray((values / values.max() * 65535).astype(np.uint16)).save(path)
    extract(replace(cached_config, split="test", relative_depth=tmp_path / "maps"))
    y = open_external(cached_config, "test")[0].read_maps(2)[0]
    assert np.corrcoef(y.ravel(), compute_external_map(102).ravel())[0, 1] > 0.995


def test_maps_of_depth_are_refused_before_any_work(config, tmp_path):
    with pytest.raises(DepthcalError, match=r"0000\.npy, increase with distance"):
        extract(replace(config, relative_depth=write_maps(tmp_path / "maps", lambda values, seed: 1 / values)))
    assert not config.cache.exists()


def test_invalid_maps_are_named(cached_config, tmp_path):
    config = replace(cached_config, split="test", relative_depth=write_maps(tmp_path / "maps"))
    directory = config.relative_depth / "test/rgb"
    np.save(directory / "0000.npy", np.ones((36, 48)))
    np.save(directory / "0001.npy", compute_external_map(101).T)
    (directory / "0002.npy").write_bytes(b"not an array")
    with pytest.raises(DepthcalError, match=r"(?s)0000.npy is constant.*0001.npy is 36x48.*0002.npy.*3 of 4"):
        extract(config)
    (directory / "0003.npy").unlink()
    with pytest.raises(DepthcalError, match=r"no entry for 1 of 4 images, such as test/rgb/0003\.png"):
        extract(config)


def make_vectors(make_name=str, offset=0):
    return {make_name(image): np.array([[seed + offset, 1, 2]], np.float16) for image, seed in SEEDS.items()}


@pytest.mark.parametrize("layout", ["relative", "absolute", "stem", "backslash", "directory"])
def test_extra_features_are_added_without_running_the_backbone(cached_config, forbid_backbone, tmp_path, layout):
    make_name = {
        "absolute": lambda image: str(cached_config.root / image),
        "stem": lambda image: image.removesuffix(".png"),
        "backslash": lambda image: ".\\" + image.replace("/", "\\"),
    }.get(layout, str)
    np.savez(path := tmp_path / "clip.npz", **make_vectors(make_name))
    if layout == "directory":
        shutil.unpack_archive(path, path := tmp_path / "clip", "zip")
    assert "nothing to compute" in run_cli(*format_arguments(cached_config), "--features", f"clip={path}").stdout
    splits = open_splits(cached_config.cache)
    for name, seeds in ("train", range(20)), ("train views", range(20)), ("test", range(100, 104)):
        values = np.array([[seed, 1, 2] for seed in seeds], np.float32)
        np.testing.assert_array_equal(splits[name].read_features("clip"), values, strict=True)
        assert "clip" in splits[name].feature_names


def test_features_persist_and_follow_the_frame_list(cached_config, tmp_path, caplog):
    def read_first_column(name):
        return open_splits(config.cache)["train"].read_features(name)[:, 0].tolist()

    config = replace(cached_config, split="train")
    digests = {open_splits(config.cache)["train"].digest}
    for name, offset in ("a", 0), ("b", 50), ("b", 70):
        np.savez(tmp_path / f"{name}.npz", **make_vectors(offset=offset))
        extract(replace(config, features={name: tmp_path / f"{name}.npz"}))
        digests.add(open_splits(config.cache)["train"].digest)
    assert len(digests) == 4 and read_first_column("b") == list(range(70, 90))

    for path in config.cache.glob("features/rooms/*/values/c*"):
        flip_bit(path)
    assert len(verify_cache(config.cache).errors) == 2
    extract(config)
    (tmp_path / "b.npz").unlink()
    extract(config)
    assert read_first_column("b") == list(range(70, 90)) and not verify_cache(config.cache).errors

    for directory in "rgb", "depth":
        get_frame_path(config, 0, directory=directory).unlink()
    extract(config)
    assert read_first_column("a") == list(range(1, 20)) and "feature b was removed" in caplog.text
    write_frame(config.root, "new.png", *generate_frame(50))
    extract(config)
    with pytest.raises(DepthcalError, match=r"no feature 'a'.*depthcal extract .* --features a=PATH"):
        read_first_column("a")


def test_only_new_values_for_existing_frames_mark_a_feature_as_changed(cached_config, tmp_path, caplog):
    def import_vectors(vectors):
        np.savez(tmp_path / "clip.npz", **vectors)
        extract(replace(cached_config, split="train", features={"clip": tmp_path / "clip.npz"}))
        return open_splits(cached_config.cache)["train"].entry.features_changed["clip"]

    assert import_vectors(make_vectors()) == 0
    assert import_vectors({image: 1.001 * vector for image, vector in make_vectors().items()}) == 0
    for directory in "rgb", "depth":
        get_frame_path(cached_config, 0, directory=directory).unlink()
    assert import_vectors(make_vectors()) == 0 and "has changed" not in caplog.text

    change_time = import_vectors(make_vectors(offset=5))
    assert change_time > 0 and "The feature clip of rooms/train has changed" in caplog.text
    assert import_vectors(make_vectors(offset=5)) == change_time
    assert (resize_time := import_vectors(dict.fromkeys(SEEDS, np.ones(4)))) > change_time
    for path in cached_config.cache.glob("features/rooms/*/values/c*"):
        flip_bit(path)
    assert import_vectors(dict.fromkeys(SEEDS, np.zeros(4))) > resize_time


@pytest.mark.integration
def test_heads_are_skipped_after_a_feature_that_they_read_is_replaced(cached_config, tmp_path, caplog):
    from depthcal import TrainConfig, train_heads
    from depthcal.calibration.recipes import DEFAULT
    from depthcal.heads import find_heads

    def import_feature(name, offset, **options):
        np.savez(path := tmp_path / f"{name}{offset}.npz", **make_vectors(offset=offset))
        extract(replace(cached_config, features={name: path}, **options))

    for name in "clip", "unused":
        import_feature(name, 0)
    recipe = replace(DEFAULT, features=("fusion", "clip"))
    heads = train_heads(TrainConfig(cached_config.cache, recipe=recipe, epochs=1))
    import_feature("unused", 5)
    for offset in 0, 5:
        import_feature("clip", offset, relative_depth=write_maps(tmp_path / "maps"))
    assert find_heads(cached_config.cache) == heads.name

    import_feature("clip", 5)
    assert find_heads(cached_config.cache) is None
    assert "the feature clip of rooms/train changed after they were trained" in caplog.text


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        (None, "no entry for 1 of 24"),
        (np.ones(4), "has 4 values, but earlier entries have 3"),
        (np.ones((2, 3)), r"is float64 \(2, 3\)"),
        (np.array([1, 2, 1e300]), "NaN or infinity"),
        (np.array([{}, 1, 2]), "pickled"),
    ],
)
def test_invalid_features_are_refused_before_any_work(config, tmp_path, vector, message):
    vectors = make_vectors() | {"test/rgb/0002.png": vector}
    np.savez(path := tmp_path / "clip.npz", **{name: values for name, values in vectors.items() if values is not None})
    with pytest.raises(DepthcalError, match=message):
        extract(replace(config, features={"clip": path}))
    assert not config.cache.exists()


def test_a_name_that_fits_two_images_is_refused(config, tmp_path):
    np.savez(path := tmp_path / "clip.npz", **make_vectors(lambda image: image.rpartition("/")[2]))
    with pytest.raises(DepthcalError, match=r"matches both train/rgb/0000\.png and test/rgb/0000\.png"):
        extract(replace(config, features={"clip": path}))


@pytest.mark.integration
def test_heads_train_on_external_inputs_and_are_refused_for_other_maps(cached_config, tmp_path):
    from depthcal import EvaluateConfig, TrainConfig, evaluate_heads, train_heads
    from depthcal.calibration.recipes import DEFAULT

    np.savez(tmp_path / "clip.npz", **make_vectors())
    cache = tmp_path / "external"
    directory = write_maps(tmp_path / "maps", lambda values, seed: seed + 1000 * values**0.5)
    extract(replace(cached_config, cache=cache, relative_depth=directory, features={"clip": tmp_path / "clip.npz"}))
    train_heads(TrainConfig(cache, recipe=replace(DEFAULT, features=("fusion", "clip")), epochs=2, out=tmp_path / "h"))
    (result,) = evaluate_heads(EvaluateConfig(cache, tmp_path / "h"))
    assert result.methods["oracle"]["abs_rel"] < 1e-3 and np.isfinite(result.methods["heads"]["abs_rel"])
    with pytest.raises(DepthcalError, match="backbone"):
        evaluate_heads(EvaluateConfig(cached_config.cache, tmp_path / "h"))
