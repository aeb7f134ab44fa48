"""Caption embedding against open_clip, with random weights, and caption generation against `generate`.

The default captioner is downloaded, because with random weights no sentence would end. Both sides use the same prompts,
sampling settings, length limit and precision, stop at the first full stop, and do not tile the image.
"""

import json
from collections.abc import Iterator

import numpy as np
import open_clip
import torch
import transformers
from safetensors.torch import save_file

from depthcal.frozen.captioning.captioner import DEFAULT_CAPTIONER, MODEL_FILES, PROMPTS, load_captioner
from depthcal.frozen.captioning.sampling import MAX_TOKENS, TEMPERATURE, TOP_K
from depthcal.frozen.hub import fetch_model_files
from depthcal.frozen.loading import load_pretrained_model, suppress_model_output
from depthcal.frozen.text import load_text_encoder
from depthcal.frozen.text.encoder import TOLERANCE
from depthcal.utils.device import select_precision

from ..inputs import RenderedFrames
from ..measurement import Context, Measurement
from ..timing import time_alternately, time_call

ARCHITECTURE, DEVICE = "RN50-quickgelu", torch.device("cpu")
ADJECTIVES = "small", "large", "wooden", "white", "dark", "long", "empty", "bright"
NOUNS = "kitchen", "table", "chair", "street", "car", "window", "bed", "tree", "lamp", "shelf", "wall", "door"


def measure_topic(context: Context) -> Iterator[Measurement]:
    yield measure_embedding(context)
    yield measure_captioning(context)


def create_captions(count: int) -> list[str]:
    """Return sentences of about 22 tokens, the length of generated captions."""
    random = np.random.default_rng(0)

    def list_objects() -> str:
        return ", a ".join(f"{random.choice(ADJECTIVES)} {random.choice(NOUNS)}" for _ in range(random.integers(3, 7)))

    return [f"{PROMPTS[i % len(PROMPTS)].answer_prefix} {list_objects()}." for i in range(count)]


def measure_embedding(context: Context) -> Measurement:
    config, captions = open_clip.get_model_config(ARCHITECTURE), create_captions(context.select_size(64, 2))
    torch.manual_seed(0)
    model, tokenizer = open_clip.CLIP(**config).eval(), open_clip.get_tokenizer(ARCHITECTURE)
    save_file(model.state_dict(), context.directory / "open_clip_model.safetensors")
    (context.directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    encoder = load_text_encoder(str(context.directory), device="cpu")

    @torch.inference_mode()
    def encode_text() -> np.ndarray:
        return model.encode_text(tokenizer(captions)).numpy()

    expected, actual = encode_text(), encoder.encode(captions).embeddings
    error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    seconds, peer_seconds = time_alternately(lambda: encoder.encode(captions), encode_text, repeats=1, warm_up=False)
    work, note = f"embed {len(captions)} captions, CLIP RN50", f"embeddings differ by at most {error:.1%}"
    return Measurement(work, seconds, "open_clip, batched", peer_seconds, 1, passed=bool(error < TOLERANCE), note=note)


def measure_captioning(context: Context) -> Measurement:
    frames, caption_count = RenderedFrames(), context.select_size(len(PROMPTS), 1)
    images = [frames[i][0] for i in range(context.select_size(4, 1))]
    captioner, directory = load_captioner(device="cpu"), fetch_model_files(DEFAULT_CAPTIONER, MODEL_FILES)
    dtype = getattr(torch, select_precision("auto", DEVICE))
    model = load_pretrained_model(transformers.AutoModelForImageTextToText, directory, dtype, DEVICE)
    with suppress_model_output():
        processor = transformers.AutoProcessor.from_pretrained(directory, do_image_splitting=False)
    stop_tokens = [model.generation_config.eos_token_id, *processor.tokenizer.convert_tokens_to_ids([".", '."'])]

    def generate_caption(prompt_index: int) -> None:
        prompt = PROMPTS[prompt_index]
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt.question}]}]
        text = f"{processor.apply_chat_template(messages, add_generation_prompt=True)} {prompt.answer_prefix}"
        inputs = processor(images=images[:1], text=text, return_tensors="pt").to(dtype=dtype)
        sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K} if prompt_index else {}
        with suppress_model_output():
            model.generate(**inputs, **sampling, max_new_tokens=MAX_TOKENS, eos_token_id=stop_tokens)

    torch.manual_seed(0)
    captioner.load_model()
    seconds = time_call(lambda: captioner.generate_captions(images, [range(caption_count)] * len(images))) / len(images)
    peer_seconds = time_call(lambda: list(map(generate_caption, range(caption_count))))
    work = f"{caption_count} captions of one image, SmolVLM-256M"
    return Measurement(work, seconds, "one `generate` for each", peer_seconds, 3, 5)
