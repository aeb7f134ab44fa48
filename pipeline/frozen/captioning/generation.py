"""Caption generation with one transformers image-text model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from ..loading import load_pretrained_model, suppress_model_output
from .sampling import MAX_TOKENS, TOP_K, CaptionDecodingState, CaptionRequest, Prompt
from .shared_prefix import SharedPrefixInputs, decode_with_shared_prefix

_SHARED_PREFIX_MODELS = {"idefics3", "smolvlm", "llava", "llava_next"}
_SHARED_PREFIX_DECODERS = {"llama", "mistral"}
"""Architectures that insert image embeddings into the input of a standard causal decoder, as `shared_prefix` requires.
The chat template must also put the image before the question."""
_MAX_FLOAT32_PARAMETERS = 500e6
_IMAGES_PER_BATCH = {"cpu": 8, "cuda": 32}


class ImageTextModel:
    """A model with its processor.

    16-bit rounding depends on the batch shape, which can change the selected tokens. Images are therefore batched only
    in a decoder that is small enough to run in float32, and the vision tower always encodes one image at a time.
    """

    def __init__(self, directory: Path, device: torch.device, precision: str) -> None:
        self._dtype = getattr(torch, precision)
        self.model = load_pretrained_model(transformers.AutoModelForImageTextToText, directory, self._dtype, device)
        with suppress_model_output():
            self.processor = transformers.AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        self._tokenizer = self.processor.tokenizer
        self._tokenizer.padding_side = "left"
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False
        text_config = self.model.config.get_text_config()
        end_tokens = [
            self.model.generation_config.eos_token_id,
            self._tokenizer.eos_token_id,
            self._tokenizer.sep_token_id,
        ]
        self._end_tokens = {int(token) for end in end_tokens if end is not None for token in np.ravel(end)}
        self._suppressed_tokens = sorted(set(self._tokenizer.all_special_ids) - self._end_tokens)
        self.shares_prefix = bool(
            self.model.config.model_type in _SHARED_PREFIX_MODELS
            and text_config.model_type in _SHARED_PREFIX_DECODERS
            and self.processor.chat_template
            and "question" in self._format_prompt(Prompt("question", "A")).partition(self.processor.image_token)[2]
        )
        self.batch_size = 1
        if self.shares_prefix and self.model.get_decoder().num_parameters() < _MAX_FLOAT32_PARAMETERS:
            self.model.get_decoder().float()
            self.model.get_output_embeddings().float()
            self.batch_size = _IMAGES_PER_BATCH[device.type]

    @torch.inference_mode()
    def generate_captions(
        self, images: Sequence[np.ndarray], requests: Sequence[Sequence[CaptionRequest]]
    ) -> list[list[str]]:
        """Return one caption per request for each of at most `batch_size` uint8 (H, W, 3) images."""
        states = [[self._create_state(*request) for request in image_requests] for image_requests in requests]
        pairs = list(zip(map(Image.fromarray, images), states, strict=True))
        with suppress_model_output():
            if self.shares_prefix:
                decode_with_shared_prefix(
                    self.model.get_decoder(), [self._build_shared_inputs(*pair) for pair in pairs], self._append_tokens
                )
            else:
                for pair in pairs:
                    self._generate_separately(*pair)
        return [[str(state.caption) for state in row] for row in states]

    def _format_prompt(self, prompt: Prompt) -> str:
        """Return the chat transcript that ends with the answer prefix."""
        messages = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt.question}]},
            {"role": "assistant", "content": [{"type": "text", "text": prompt.answer_prefix}]},
        ]
        return self.processor.apply_chat_template(messages, continue_final_message=True).rstrip()

    def _create_state(self, prompt: Prompt, rng: np.random.Generator | None) -> CaptionDecodingState:
        answer_prefix = prompt.answer_prefix if self.processor.chat_template else ""
        prefix_tokens = self._tokenizer.encode(answer_prefix, add_special_tokens=False)

        def decode_tokens(tokens: list[int]) -> str:
            return self._tokenizer.decode(prefix_tokens + [token for token in tokens if token not in self._end_tokens])

        return CaptionDecodingState(prompt, rng, decode_tokens, self._end_tokens)

    def _prepare_inputs(self, image: Image.Image, prompts: Sequence[Prompt]) -> Any:
        """Return one row of inputs per prompt. A model with no chat template, such as BLIP, gets only the image."""
        if self.processor.chat_template:
            texts = [self._format_prompt(prompt) for prompt in prompts]
            has_bos_token = bool(self._tokenizer.bos_token) and texts[0].startswith(self._tokenizer.bos_token)
            inputs = self.processor(
                images=[[image]] * len(texts),
                text=texts,
                padding=len(texts) > 1,
                add_special_tokens=not has_bos_token,
                return_tensors="pt",
            )
        else:
            inputs = self.processor(images=[image] * len(prompts), return_tensors="pt")
        return inputs.to(self.model.device, dtype=self._dtype)

    def _select_candidates(self, logits: torch.Tensor) -> list[tuple[list[int], list[float]]]:
        logits[:, self._suppressed_tokens] = -torch.inf
        top = logits.topk(TOP_K)
        return list(zip(top.indices.tolist(), top.values.tolist(), strict=True))

    def _append_tokens(self, states: Sequence[CaptionDecodingState], hidden: torch.Tensor) -> None:
        for state, candidates in zip(
            states, self._select_candidates(self.model.get_output_embeddings()(hidden)), strict=True
        ):
            state.append_token(*candidates)

    def _build_shared_inputs(self, image: Image.Image, states: list[CaptionDecodingState]) -> SharedPrefixInputs:
        """Encode the image once, and split the prompts into their common prefix and one suffix each."""
        inputs = self._prepare_inputs(image, [states[0].prompt])
        first_prompt_ids = inputs.pop("input_ids")[0].tolist()
        pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_"))}
        features = torch.cat(list(self.model.get_image_features(**pixels, return_dict=True).pooler_output))
        image_token = self.model.config.image_token_id
        prompts = [self._tokenizer.encode(self._format_prompt(d.prompt), add_special_tokens=False) for d in states]
        suffixes = [ids[ids.index(image_token) + 1 :] for ids in prompts]
        prefix = first_prompt_ids[: -len(suffixes[0])]
        ids = torch.tensor(prefix + [token for suffix in suffixes for token in suffix], device=self.model.device)
        embeddings = self.model.get_input_embeddings()(ids)
        embeddings[ids == image_token] = features.flatten(0, -2).to(embeddings.dtype)
        return SharedPrefixInputs(embeddings, len(prefix), [len(suffix) for suffix in suffixes], states)

    def _generate_separately(self, image: Image.Image, states: list[CaptionDecodingState]) -> None:
        """Run the model's own `generate` with one row per prompt, forcing the tokens that `states` select."""

        def force_tokens(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            forced = torch.full_like(logits, -torch.inf)
            for row, (state, candidates) in enumerate(zip(states, self._select_candidates(logits), strict=True)):
                forced[row, state.append_token(*candidates) if state.caption is None else min(self._end_tokens)] = 0
            return forced

        def check_finished(ids: torch.Tensor, logits: torch.Tensor, **_: Any) -> torch.Tensor:
            return torch.tensor([state.caption is not None for state in states], device=ids.device)

        self.model.generate(
            **self._prepare_inputs(image, [state.prompt for state in states]),
            max_new_tokens=MAX_TOKENS,
            do_sample=False,
            num_beams=1,
            logits_processor=[force_tokens],
            stopping_criteria=[check_finished],
        )
