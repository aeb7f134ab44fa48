"""Token selection, stopping criteria and post-processing for one caption."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MIN_WORDS = 6
MAX_TOKENS = 40
TOP_K = 20
"""Each token is selected from this many candidates with the highest logits."""
TEMPERATURE = 0.6
DECODING_SETTINGS = (1, MIN_WORDS, MAX_TOKENS, TOP_K, TEMPERATURE)
"""Hashed into the captioner's fingerprint. Increment the first value when a change to this file changes captions."""

_SENTENCE_END = re.compile(r"""(?<!\d)[.!?]["”']?$|[.!?]["”']?(?=\s)|(?=\n)""")
"""A full stop after a digit matches only if whitespace follows, so decimal numbers do not end a sentence."""
_REPEATED_PHRASE = re.compile(r"(\b\w[^,]*? )\1\1")


@dataclass(frozen=True)
class Prompt:
    question: str
    answer_prefix: str
    """The first words of the answer, which prevent a small model from answering with one word or a list."""


class CaptionRequest(NamedTuple):
    prompt: Prompt
    rng: np.random.Generator | None
    """None selects greedy decoding."""


@dataclass
class CaptionDecodingState:
    """Accumulates tokens, greedily or sampled with `rng`, until they form one sentence without repetition."""

    prompt: Prompt
    rng: np.random.Generator | None
    decode_tokens: Callable[[list[int]], str]
    """Maps generated tokens to the text of the answer, including its prefix."""
    end_tokens: Collection[int]
    tokens: list[int] = field(default_factory=list)
    caption: str | None = None
    """None until the sentence is complete."""

    def append_token(self, candidates: Sequence[int], logits: Sequence[float]) -> int:
        """Append and return one of `candidates`, which are sorted by descending `logits`."""
        scores = np.array(logits) / TEMPERATURE
        if self.rng:
            scores += self.rng.gumbel(size=len(scores))
        ranked = [candidates[i] for i in np.argsort(-scores, kind="stable")]
        token = next((token for token in ranked if not self._is_premature_end(token)), ranked[0])
        self.tokens.append(token)
        text = self.decode_tokens(self.tokens).lstrip()
        self.caption = finalize_caption(
            text, has_ended=token in self.end_tokens, at_token_limit=len(self.tokens) >= MAX_TOKENS
        )
        return token

    def _is_premature_end(self, token: int) -> bool:
        text = self.decode_tokens([*self.tokens, token]).lstrip()
        return len(text.split()) < MIN_WORDS and (token in self.end_tokens or bool(_SENTENCE_END.search(text)))


def finalize_caption(text: str, *, has_ended: bool = False, at_token_limit: bool = False) -> str | None:
    """Return the finished caption for `text`, or None if generation must continue.

    The caption ends at the first full stop, before a repeated clause or, if `at_token_limit`, after the last complete
    clause. `has_ended` means that the model produced an end token.
    """
    if sentence_end := _SENTENCE_END.search(text):
        text, has_ended = text[: sentence_end.end()], True
    if repetition := _REPEATED_PHRASE.search(text):
        text, has_ended = text[: repetition.end(1)], True
    clauses = text.split(",")
    complete_clauses = clauses if has_ended else clauses[:-1]
    normalized = [clause.strip(" .").removeprefix("and ") for clause in complete_clauses]
    repeat_index = next(
        (
            i
            for i, clause in enumerate(normalized)
            if any(_is_repetition(earlier, clause) for earlier in normalized[:i])
        ),
        None,
    )
    if repeat_index is None and not (has_ended or at_token_limit):
        return None
    sentence = " ".join(",".join(complete_clauses[:repeat_index] or clauses).split()).rstrip(":;,")
    return sentence[:1].upper() + sentence[1:] + ("" if re.search(r"""[.!?]["”']?$""", sentence) else ".")


def _is_repetition(earlier: str, clause: str) -> bool:
    return (len(clause.split()) > 1 and f" {earlier}".endswith(f" {clause}")) or clause == earlier
