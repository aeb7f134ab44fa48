"""The captioner against transformers' own `generate`, on tiny models of the real classes."""

import weakref

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from depthcal.errors import DepthcalError
from depthcal.frozen import hub
from depthcal.frozen.captioning import generation
from depthcal.frozen.captioning.captioner import (
    PROMPTS,
    Captioner,
    get_default_caption_count,
    identify_captioner,
    load_captioner,
)
from depthcal.frozen.captioning.generation import ImageTextModel
from depthcal.frozen.captioning.sampling import MAX_TOKENS, CaptionRequest, finalize_caption
from depthcal.utils import device as devices
from tests.tiny_text import build_word_tokenizer, write_tiny_captioner, write_tiny_text_encoder

CPU = torch.device("cpu")


def build_requests():
    return [CaptionRequest(prompt, np.random.default_rng(n) if n else None) for n, prompt in enumerate(PROMPTS)]


@pytest.mark.parametrize("name", ["llava", "other_llava"])
def test_shared_prefix_decoding_matches_separate_generate_calls(request, monkeypatch, images, name):
    directory = request.getfixturevalue(name)
    shared = ImageTextModel(directory, CPU, "float32")
    monkeypatch.setattr(generation, "_SHARED_PREFIX_MODELS", set())
    plain = ImageTextModel(directory, CPU, "float32")
    assert shared.shares_prefix and not plain.shares_prefix
    images = images[:2]
    expected = [
        [plain.generate_captions([image], [[caption_request]])[0][0] for caption_request in build_requests()]
        for image in images
    ]
    assert shared.generate_captions(images, [build_requests() for _ in images]) == expected
    assert plain.generate_captions(images[:1], [build_requests()]) == expected[:1]
    assert len({caption for captions in expected for caption in captions}) > 7


@pytest.mark.parametrize(
    ("user", "assistant", "expected"),
    [
        ("[INST] <image>\n{{ text }} [/INST]", " {{ text }}</s> ", "[INST] <image>\n{} [/INST] A"),
        (
            "USER: <image>\n{{ text }} ",
            "ASSISTANT: {% generation %}{{ text }} {% endgeneration %}",
            "USER: <image>\n{} ASSISTANT: A",
        ),
    ],
    ids=["mistral", "vicuna"],
)
def test_prompts_follow_mistral_and_vicuna_chat_templates(llava, images, user, assistant, expected):
    model, prompt = ImageTextModel(llava, CPU, "float32"), PROMPTS[3]
    model.processor.chat_template = (
        "{% for message in messages %}{% set text = message.content[-1].text %}"
        f"{{% if message.role == 'user' %}}{user}{{% else %}}{assistant}{{% endif %}}{{% endfor %}}"
    )
    assert model._format_prompt(prompt) == expected.format(prompt.question)
    shared = model.generate_captions(images[:1], [build_requests()])
    model.shares_prefix = False
    assert model.generate_captions(images[:1], [build_requests()]) == shared


def test_first_caption_matches_greedy_generate(monkeypatch, llava, images):
    monkeypatch.setattr(devices, "select_precision", lambda *_: "float32")
    model = transformers.AutoModelForImageTextToText.from_pretrained(llava)
    processor = transformers.AutoProcessor.from_pretrained(llava)
    prompt, captioner = PROMPTS[0], load_captioner(llava, "cpu")
    for image in images[:2]:
        text = f"USER: <image> {prompt.question} ASSISTANT: {prompt.answer_prefix}"
        inputs = processor(images=Image.fromarray(image), text=text, return_tensors="pt")
        stops = processor.tokenizer.convert_tokens_to_ids(["</s>", ".", "?"])
        settings = {"eos_token_id": stops, "min_new_tokens": 2, "suppress_tokens": [0, 1, 3, 4]}
        tokens = model.generate(**inputs, **settings, max_new_tokens=MAX_TOKENS)[0, inputs["input_ids"].shape[1] :]
        answer = f"{prompt.answer_prefix} {processor.decode(tokens, skip_special_tokens=True)}"
        assert captioner.describe_image(image) == finalize_caption(
            answer, has_ended=tokens[-1].item() in stops, at_token_limit=True
        )


def test_captions_do_not_depend_on_order_batch_or_count(llava, images):
    captioner, images = load_captioner(llava), images[:4]
    batched = captioner.generate_captions(images, [range(7)] * len(images))
    assert captioner.generate_captions(images[::-1], [range(7)] * len(images)) == batched[::-1]
    assert captioner.generate_captions(images[2:4], [range(3, 7), range(2)]) == [batched[2][3:], batched[3][:2]]
    assert [captioner.describe_image(image) for image in images] == [captions[0] for captions in batched]
    assert all(captions[1] != captions[6] for captions in batched)  # one prompt, two seeds


@pytest.mark.parametrize("shape", [(5, 5), (3, 200), (1, 1)])
def test_extreme_image_shapes_are_captioned(llava, shape):
    assert load_captioner(llava).describe_image(np.full((*shape, 3), 90, np.uint8)).startswith(PROMPTS[0].answer_prefix)


def test_paper_preset_loads_one_model_at_a_time(monkeypatch, llava, other_llava, images):
    single_captioners = [load_captioner(directory) for directory in (other_llava, llava)]
    directories = {"llava-hf/llava-v1.6-mistral-7b-hf": other_llava, "llava-hf/llava-v1.6-vicuna-7b-hf": llava}
    loaded, load = [], generation.load_pretrained_model

    def record_load(*arguments):
        assert not any(model() for model in loaded)
        loaded.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(hub, "fetch_model_files", lambda source, patterns: directories[source])
    monkeypatch.setattr(generation, "load_pretrained_model", record_load)
    paper = Captioner("paper", None)
    partitions = paper.partition_indices(get_default_caption_count("paper"))
    assert partitions == [range(5), range(5, 15)]
    for indices, captioner in zip(partitions, single_captioners, strict=True):
        assert paper.generate_captions(images[:1], [indices]) == captioner.generate_captions(images[:1], [indices])
    assert len(loaded) == 2


def test_large_decoder_uses_batch_size_one(monkeypatch, llava, images):
    monkeypatch.setattr(generation, "_MAX_FLOAT32_PARAMETERS", 0)
    captioner = load_captioner(llava)
    assert captioner.load_model().batch_size == 1
    assert captioner.generate_captions(images[:2], [range(5)] * 2)[1:] == captioner.generate_captions(
        images[1:2], [range(5)]
    )


def test_model_without_chat_template_receives_no_prompt(tmp_path, images):
    tokenizer = build_word_tokenizer()
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "sep_token_id": 2, "pad_token_id": 3}
    config = transformers.BlipConfig(text_config=size | tokens, vision_config=size | {"image_size": 32})
    torch.manual_seed(0)
    transformers.BlipForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.BlipProcessor(transformers.BlipImageProcessor(size=32), tokenizer).save_pretrained(tmp_path)
    captions = load_captioner(str(tmp_path)).generate_captions(images[:1], [range(3)])[0]
    assert len(set(captions)) == 3
    assert not any(caption.startswith(PROMPTS[0].answer_prefix) or "<" in caption for caption in captions)


def test_default_fingerprint_matches_release_0_1():
    """The first 8 digits are part of the names of stored caption files."""
    assert identify_captioner().fingerprint.startswith("bb8cf72d")


def test_fingerprint_depends_on_weights_not_path(tmp_path, llava):
    assert identify_captioner(str(write_tiny_captioner(tmp_path))).fingerprint == identify_captioner(llava).fingerprint
    assert (
        identify_captioner(str(write_tiny_captioner(tmp_path, seed=1))).fingerprint
        != identify_captioner(llava).fingerprint
    )


def test_wrong_model_type_raises_single_line_error(tmp_path):
    with pytest.raises(DepthcalError, match=r"\A[^\n]*image-text model[^\n]*\Z"):
        load_captioner(str(write_tiny_text_encoder(tmp_path)))


@pytest.mark.integration
def test_default_model_describes_real_frames(samples):
    files = ["nyu/sync/group_072/rgb_00920.jpg", "streets/train/rgb/stereo_000004.jpg"]
    bedroom, street = (np.array(Image.open(samples / file)) for file in files)
    captioner = load_captioner()
    captions = captioner.generate_captions([bedroom, street], [range(2)] * 2)
    assert "bedroom" in captions[0][0] and "street" in captions[1][0]
    assert captioner.describe_image(street) == captions[1][0]
    assert all(len(caption.split()) >= 6 and caption.endswith(".") for row in captions for caption in row)
