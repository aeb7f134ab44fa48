"""Text encoders against open_clip's `encode_text` and against pooling computed in NumPy."""

import json
import shutil
import subprocess
import sys

import numpy as np
import open_clip
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from depthcal.errors import DepthcalError
from depthcal.frozen import hub
from depthcal.frozen.text import DEFAULT_TEXT_ENCODER, TOLERANCE, TextEncoder, identify_text_encoder, load_text_encoder
from depthcal.frozen.text.encoder import PROBE, EncodedCaptions
from depthcal.utils.model_id import ModelId
from tests.tiny_text import write_tiny_clip, write_tiny_text_encoder

CAPTIONS = [
    "The image shows a kitchen with a table.",
    "The image shows a kitchen",
    "The image shows a street.",
    "THE IMAGE SHOWS A STREET.",
    "",
    "Küche &amp; 厨房 🛋!",
    "a room <end_of_text> and more",
    "chair " * 75,
    "chair " * 76,
    *(f"The image shows {n} cars and {n * n} trees by a long road." for n in range(120)),
]


def encode_text(directory, captions):
    model = open_clip.create_model(f"local-dir:{directory}", require_pretrained=True).eval()
    with torch.inference_mode():
        return model.encode_text(open_clip.get_tokenizer(f"local-dir:{directory}")(captions)).numpy()


def compute_relative_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_tiny_text_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module", params=["clip", "bert"])
def encoder(request):
    return load_text_encoder(str(request.getfixturevalue(request.param)), precision="float32")


@pytest.mark.parametrize(
    "variant",
    [{}, {"quick_gelu": False}, {"custom_text": True}, {"no_causal_mask": True, "pool_type": "last"}],
    ids=["openai", "gelu", "custom text", "not causal"],
)
def test_tower_matches_encode_text(tmp_path, variant):
    directory = write_tiny_clip(tmp_path, **variant)
    encoded = load_text_encoder(str(directory), precision="float32").encode(CAPTIONS)
    assert compute_relative_error(encoded.embeddings, encode_text(directory, CAPTIONS)) < 1e-5
    assert encoded.embeddings.dtype == np.float32
    assert [CAPTIONS[i] for i in np.flatnonzero(encoded.cut)] == [
        "chair " * 76
    ]  # 75 tokens fit between the start and end tokens


def test_bfloat16_error_is_within_tolerance(clip):
    embeddings = load_text_encoder(str(clip), precision="bfloat16").encode(CAPTIONS).embeddings
    assert 1e-4 < compute_relative_error(embeddings, encode_text(clip, CAPTIONS)) < TOLERANCE


@settings(max_examples=12)
@given(st.lists(st.lists(st.sampled_from(["a", "red", "car", ","]), max_size=90).map(" ".join), min_size=1, max_size=6))
def test_embedding_is_independent_of_batch_composition(encoder, captions):
    batched = encoder.encode(captions).embeddings
    assert compute_relative_error(batched, np.concatenate([encoder.encode([c]).embeddings for c in captions])) < 1e-5
    assert np.array_equal(batched[::-1], encoder.encode(captions[::-1]).embeddings)


def test_probe_embedding_and_empty_input(encoder):
    assert np.array_equal(encoder.embed_probe(), encoder.encode([PROBE]).embeddings[0])
    assert encoder.encode([]).embeddings.shape == (0, encoder.width)


def test_duplicate_captions_are_embedded_once():
    embedded = []

    def embed_lengths(captions):
        embedded.extend(captions)
        return EncodedCaptions(np.float32([[len(c)] for c in captions]), np.array([c == "ccc" for c in captions]))

    encoded = TextEncoder(ModelId("lengths", "0"), embed_lengths).encode(["ccc", "a", "ccc"])
    assert embedded == [PROBE, "a", "ccc"]
    assert encoded.embeddings.tolist() == [[3], [1], [3]]
    assert encoded.cut.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("pooling", "normalise", "pool_reference"),
    [
        ({"pooling_mode_mean_tokens": True}, True, lambda x: x.mean(0) / np.linalg.norm(x.mean(0))),
        ({"pooling_mode": "cls"}, False, lambda x: x[0]),
        ({"pooling_mode_lasttoken": True}, False, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, False, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode_weightedmean_tokens": True}, False, lambda x: np.average(x, 0, np.arange(len(x)) + 1)),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            False,
            lambda x: np.r_[x.max(0), x.mean(0)],
        ),
    ],
)
def test_sentence_encoder_applies_configured_pooling_and_truncation(tmp_path, pooling, normalise, pool_reference):
    directory = write_tiny_text_encoder(tmp_path, pooling=pooling, normalise=normalise)
    captions = ["A long street.", "Bed", "x " * 126, "x " * 126 + "y"]
    encoded = load_text_encoder(str(directory)).encode(captions)
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )
    for caption, embedding in zip([*captions[:3], captions[2]], encoded.embeddings, strict=True):
        tokens = model(**tokenizer(caption, return_tensors="pt")).last_hidden_state[0].detach().numpy()
        assert compute_relative_error(embedding, pool_reference(tokens)) < 1e-5
    assert encoded.cut.tolist() == [False, False, False, True]


def test_model_without_modules_file_uses_mean_pooling(tmp_path, bert):
    directory = shutil.copytree(bert, tmp_path / "distilbert")
    size = {"dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "vocab_size": 80, "initializer_range": 0.2}
    model = transformers.DistilBertModel(transformers.DistilBertConfig(**size)).eval()
    model.save_pretrained(directory)
    (directory / "modules.json").unlink()
    captions, tokenizer = ["A long street.", "Bed"], transformers.AutoTokenizer.from_pretrained(bert)
    means = [model(torch.tensor([tokenizer.encode(c)])).last_hidden_state[0].mean(0).tolist() for c in captions]
    assert compute_relative_error(load_text_encoder(str(directory)).encode(captions).embeddings, np.array(means)) < 1e-5
    save_file({"embeddings.LayerNorm.bias": torch.zeros(32)}, directory / "model.safetensors")
    with pytest.raises(DepthcalError, match="lacks"):
        load_text_encoder(str(directory))


@pytest.mark.integration
def test_minilm_matches_published_similarities():
    """The example in sentence-transformers' own README."""
    sentences = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    embeddings = load_text_encoder("all-MiniLM-L6-v2").encode(sentences).embeddings
    assert embeddings @ embeddings[0] == pytest.approx([1, 0.6660, 0.1046], abs=2e-4)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("source", "fingerprint", "norm", "leading_values"),
    [
        ("all-MiniLM-L6-v2", "7ef290de435d822cac933de9b7ffd4b4", 1, [0.0786953, 0.0162056, -0.0392667, 0.0392572]),
        (DEFAULT_TEXT_ENCODER, "94ce6a9d2a2082326e0bf51a011f32d1", 9.704638, [-0.222181, 0.392625, 0.253253, 0.001086]),
    ],
)
def test_fingerprint_and_probe_match_release_0_1(source, fingerprint, norm, leading_values):
    """Stored caches and heads hold these values, which depthcal 0.1.0 computed."""
    encoder = load_text_encoder(source, device="cpu", precision="float32")
    assert encoder.id.fingerprint == fingerprint
    assert np.linalg.norm(encoder.embed_probe()) == pytest.approx(norm, rel=1e-5)
    assert encoder.embed_probe()[:4] == pytest.approx(leading_values, abs=1e-5)


def test_loading_leaves_global_random_state_unchanged(clip):
    state = torch.get_rng_state()
    load_text_encoder(str(clip), device="cpu")
    assert torch.equal(torch.get_rng_state(), state)


def test_checkpoint_with_more_layers_than_config_is_rejected(clip, tmp_path):
    directory = shutil.copytree(clip, tmp_path / "model")
    edit_json(directory / "open_clip_config.json", lambda config: config["model_cfg"]["text_cfg"].update(layers=2))
    with pytest.raises(DepthcalError, match=r"resblocks\.2"):
        load_text_encoder(str(directory))


def test_fingerprint_depends_on_contents_not_path(tmp_path, clip, bert):
    for directory, file, change in [
        (clip, "open_clip_config.json", lambda config: config["model_cfg"].update(quick_gelu=False)),
        (bert, "1_Pooling/config.json", lambda config: config.update(pooling_mode="cls")),
    ]:
        copy = shutil.copytree(directory, tmp_path / directory.name)
        fingerprint = identify_text_encoder(str(directory)).fingerprint
        assert identify_text_encoder(str(copy)).fingerprint == fingerprint
        edit_json(copy / file, change)
        assert identify_text_encoder(str(copy)).fingerprint != fingerprint
    assert identify_text_encoder(str(write_tiny_text_encoder(tmp_path / "other", seed=1))).fingerprint != fingerprint


def test_tags_and_hub_id_resolve_to_same_quickgelu_fingerprint(monkeypatch, clip, tmp_path):
    directory, requested = shutil.copytree(clip, tmp_path / "rn50"), set()
    config = {"model_cfg": open_clip.get_model_config("RN50-quickgelu")}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    monkeypatch.setattr(hub, "fetch_model_files", lambda source, patterns: requested.add(source) or directory)
    repository = open_clip.get_pretrained_cfg("RN50-quickgelu", "openai")["hf_hub"].rstrip("/")
    names = [DEFAULT_TEXT_ENCODER, "RN50/openai", f"hf-hub:{repository}"]
    assert len({identify_text_encoder(name).fingerprint for name in names}) == 1
    assert requested == {repository}


@pytest.mark.parametrize("source", ["RN50", "RN50/nonsense"])
def test_architecture_without_valid_tag_is_rejected(source):
    with pytest.raises(DepthcalError, match=r"no trained weights.*openai"):
        load_text_encoder(source)


@pytest.mark.parametrize(
    ("kind", "weights", "required_key"),
    [
        ("clip", "open_clip_model.safetensors", "transformer.resblocks.1.mlp.c_fc.weight"),
        ("bert", "model.safetensors", "encoder.layer.0.output.dense.weight"),
    ],
)
def test_missing_truncated_or_pickled_weights_are_rejected(request, tmp_path, kind, weights, required_key):
    path = shutil.copytree(request.getfixturevalue(kind), tmp_path / "model") / weights
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file({name: value for name, value in tensors.items() if name != required_key}, path)
    with pytest.raises(DepthcalError, match=required_key[-17:]):
        load_text_encoder(str(path.parent))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(DepthcalError, match="Cannot use"):
        load_text_encoder(str(path.parent))
    path.unlink()
    torch.save(tensors, path.with_name("pytorch_model.bin"))
    with pytest.raises(DepthcalError, match="safetensors only"):
        load_text_encoder(str(path.parent))


def test_unsupported_module_or_missing_tokenizer_is_rejected(tmp_path):
    directory = write_tiny_text_encoder(tmp_path)
    edit_json(directory / "modules.json", lambda modules: modules.append({"path": "3", "type": "models.Dense"}))
    with pytest.raises(DepthcalError, match="Dense"):
        load_text_encoder(str(directory))
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(DepthcalError, match="no tokenizer"):
        load_text_encoder(str(directory))


@pytest.mark.integration
def test_imports_are_lazy_and_loading_is_silent(tmp_path, monkeypatch, clip, bert):
    script = f"""
import sys
from depthcal.errors import DepthcalError
from depthcal.frozen import text
text.identify_text_encoder({str(clip)!r})
try:
    text.load_text_encoder("all-MiniLM-L6-v2")
except DepthcalError as error:
    print(error)
assert not {{"torch", "transformers", "open_clip"}} & set(sys.modules)
text.load_text_encoder({str(bert)!r}).encode(["word " * 500])
assert not {{"open_clip", "sentence_transformers"}} & set(sys.modules)
text.load_text_encoder({str(clip)!r}).encode(["word " * 500])
"""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Cannot download") and result.stdout.count("\n") == 1
