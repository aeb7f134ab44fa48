"""Finding, identifying and refusing checkpoints."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from depthcal.errors import DepthcalError
from depthcal.frozen import hub
from depthcal.frozen.backbones import identify_backbone, load_backbone
from depthcal.frozen.backbones.edges import sharpen_edges
from depthcal.frozen.backbones.starter import list_starter_decoders
from depthcal.utils.device import select_precision
from tests.backbones.images import make_image


@pytest.fixture
def model_copy(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "copy")


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(directory, changes):
    tensors = {name: value.clone() for name, value in load_file(directory / "model.safetensors").items()} | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, directory / "model.safetensors")


def get_fingerprint(source, **settings):
    return identify_backbone(source, **settings).fingerprint


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_the_identity_loads_the_same_model_from_another_directory(model_copy, monkeypatch):
    monkeypatch.chdir(model_copy.parent)
    identity = load_backbone("copy", size=(42, 70), keep_border=True).id
    monkeypatch.chdir(model_copy)
    again = load_backbone(identity.source, precision="float32", **json.loads(json.dumps(identity.settings)))
    assert again.id == identity and again.get_input_size(480, 640) == (42, 70)


def test_fingerprint_ignores_path_and_file_format(model_directory, model_copy):
    torch.save(load_file(model_copy / "model.safetensors"), model_copy / "pytorch_model.bin")
    (model_copy / "model.safetensors").unlink()
    assert get_fingerprint(model_copy) == get_fingerprint(model_directory) == get_fingerprint(model_directory, size=56)


def test_fingerprint_depends_on_weights_config_and_preprocessing(model_copy):
    found = [get_fingerprint(model_copy, **one) for one in ({}, {"size": 70}, {"keep_border": True})]
    change_weights(model_copy, {"head.conv3.bias": torch.tensor([0.75])})
    found.append(get_fingerprint(model_copy))
    change_json(model_copy / "preprocessor_config.json", image_std=[0.5, 0.5, 0.5])
    found.append(get_fingerprint(model_copy))
    encoder = json.loads((model_copy / "config.json").read_text())["backbone_config"]
    change_json(model_copy / "config.json", backbone_config=encoder | {"num_attention_heads": 2})
    assert len({*found, get_fingerprint(model_copy)}) == 6


@pytest.mark.integration
def test_the_starter_is_dinov2_small_under_the_shipped_decoder(tmp_path):
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Model

    config = DepthAnythingConfig()
    config.backbone_config.out_indices = [3, 6, 9, 12]
    model = DepthAnythingForDepthEstimation(config).eval()
    encoder = Dinov2Model.from_pretrained("facebook/dinov2-small").state_dict()
    model.load_state_dict(
        {f"backbone.{name}": value for name, value in encoder.items()} | load_file(list_starter_decoders()["starter"])
    )
    model.config.sharpens_edges = True
    model.save_pretrained(tmp_path)
    assert get_fingerprint("starter") == get_fingerprint(tmp_path, size=266)

    image = make_image(266, 350)
    pixels = (torch.from_numpy(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        expected = sharpen_edges(model(pixels := pixels.permute(2, 0, 1)[None]).predicted_depth, pixels)
    torch.testing.assert_close(
        load_backbone("starter", precision="float32", device="cpu").run([image]).y, expected, rtol=1e-4, atol=1e-4
    )
    assert (load_backbone("starter").run([image]).y - expected).abs().mean() < 0.01 * expected.mean()


@pytest.mark.integration
def test_identifying_again_needs_no_torch_and_loading_no_transformers(model_directory):
    identify_backbone(model_directory)
    process = run_python(
        "import sys; from depthcal.frozen.backbones import *\n"
        f"identify_backbone({str(model_directory)!r}); assert 'torch' not in sys.modules\n"
        f"load_backbone({str(model_directory)!r}); assert 'transformers' not in sys.modules"
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type 'bert', for which it is not known"),
        ({"depth_estimation_type": "log"}, "Cannot tell whether"),
        ({"model_type": "zoedepth"}, "Cannot use"),
        ({"backbone_config": {"out_indices": [4]}}, "Cannot use"),
    ],
)
def test_unknown_or_mismatched_models_are_refused(model_copy, changes, message):
    change_json(model_copy / "config.json", **changes)
    with pytest.raises(DepthcalError, match=message):
        load_backbone(model_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"neck.convs.2.weight": None}, "lacks the weight neck.convs.2.weight"),
        ({"backbone.embeddings.register_tokens": torch.ones(1)}, "such as backbone.embeddings.register_tokens"),
        ({"head.conv1.weight": torch.ones(4, 5, 3, 3)}, "do not fit"),
        ({"backbone.encoder.layer.0.layer_scale1.lambda1": torch.ones(3)}, "do not fit"),
        ({"head.conv3.bias": torch.tensor([torch.nan])}, "NaN"),
    ],
)
def test_weights_load_strictly(model_copy, changes, message):
    change_weights(model_copy, changes)
    with pytest.raises(DepthcalError, match=message):
        load_backbone(model_copy)


@pytest.mark.parametrize(("name", "absent"), [("model.safetensors", "has no weights"), ("config.json", "ends in -hf")])
def test_error_names_truncated_or_missing_file(model_copy, name, absent):
    os.truncate(model_copy / name, 100)
    with pytest.raises(DepthcalError, match=name):
        load_backbone(model_copy)
    (model_copy / name).unlink()
    with pytest.raises(DepthcalError, match=absent):
        load_backbone(model_copy)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": DirectoryCreator()}, tmp_path / "model.pt")
    with pytest.raises(DepthcalError, match="more than plain tensors"):
        load_backbone(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_missing_source_error_gives_corrective_action(tmp_path):
    with pytest.raises(DepthcalError, match=r"no .*dpt_hybrid_nyu\.pt.*isl-org/DPT"):
        load_backbone(tmp_path / "dpt_hybrid_nyu.pt")
    with pytest.raises(DepthcalError, match="neither a directory nor a hub id"):
        load_backbone(tmp_path / "typo")
    with pytest.raises(DepthcalError, match="`starter`"):
        load_backbone("startr")


@pytest.mark.parametrize(
    "settings",
    [{"size": 0}, {"size": 5000}, {"size": (480, 640)}, {"precision": "int8"}, {"device": "gpu"}],
)
def test_bad_settings_are_refused(model_directory, settings):
    with pytest.raises(DepthcalError):
        load_backbone(model_directory, **settings)


def test_bfloat16_is_the_default_only_with_instructions_for_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    assert select_precision("auto", torch.device("cpu")) == "float32"


@pytest.mark.integration
def test_offline_error_is_one_line(tmp_path):
    process = run_python(
        "from depthcal.frozen.backbones import *; from depthcal.errors import DepthcalError\n"
        "try: load_backbone(DEFAULT_BACKBONE)\n"
        "except DepthcalError as error: print(error)",
        HF_HUB_OFFLINE="1",
        HF_HOME=str(tmp_path),
        HF_HUB_CACHE=str(tmp_path),
    )
    assert process.stdout.startswith("Cannot download depth-anything/") and process.stdout.count("\n") == 1
    assert "Unset HF_HUB_OFFLINE" in process.stdout
    assert process.stderr == ""


@pytest.fixture
def hub_downloads(model_directory, tmp_path, monkeypatch):
    """Serve the test model as any hub id, into a cache without file listings. Return the list of downloads."""
    snapshot, downloads = tmp_path / "snapshots" / "commit", []

    def download_snapshot(source, allow_patterns, local_files_only=False):
        if local_files_only and not snapshot.exists():
            raise FileNotFoundError(source)
        if not local_files_only:
            downloads.append(allow_patterns)
            snapshot.mkdir(parents=True, exist_ok=True)
            for path in (path for pattern in allow_patterns for path in model_directory.glob(pattern)):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    return downloads


@pytest.mark.parametrize("deleted_file", ["model.safetensors", "preprocessor_config.json"])
def test_hub_model_is_downloaded_only_when_a_file_is_missing(model_directory, tmp_path, hub_downloads, deleted_file):
    identity = identify_backbone("someone/tiny")
    assert (identity.source, identity.fingerprint) == ("someone/tiny", get_fingerprint(model_directory))
    hub_downloads.clear()
    assert identify_backbone("someone/tiny") == identity and not hub_downloads
    (tmp_path / "snapshots" / "commit" / deleted_file).unlink()
    assert identify_backbone("someone/tiny") == identity and len(hub_downloads) == 1


def test_identification_works_without_a_writable_memo_directory(model_directory, model_copy, tmp_path, monkeypatch):
    expected = get_fingerprint(model_directory)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert get_fingerprint(model_copy) == expected
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # a user without a home directory
    monkeypatch.chdir(tmp_path)
    assert get_fingerprint(model_copy) == expected and not (tmp_path / "~").exists()


def test_file_hash_depends_on_contents_only(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_bytes(b"one")
    second.write_bytes(b"one")
    assert hub.hash_files([first]) == hub.hash_files([second])
    second.write_bytes(b"other")
    assert hub.hash_files([first]) != hub.hash_files([second])
