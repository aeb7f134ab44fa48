import numpy as np
import pytest

from depthcal.frozen.captioning.sampling import TEMPERATURE, CaptionDecodingState, Prompt, finalize_caption

WORDS = ["", ".", " bed", " lamp"]
END, STOP, BED, LAMP = range(4)


def create_state(answer_prefix, random=None):
    return CaptionDecodingState(
        Prompt("?", answer_prefix), random, lambda tokens: answer_prefix + "".join(WORDS[t] for t in tokens), {END}
    )


@pytest.mark.parametrize(
    ("text", "state", "caption"),
    [
        ("A room with a bed", {}, None),
        ("A room with a bed.", {}, "A room with a bed."),
        ("A room. It has", {}, "A room."),
        ("A wall 2.", {}, None),
        ("A wall 2.5 m high", {}, None),
        ("House number 5. It", {}, "House number 5."),
        ('A sign says "Stop."', {}, 'A sign says "Stop."'),
        ("A room with:\n-", {}, "A room with."),
        ("a  room", {"has_ended": True}, "A room."),
        ("There is a chair, a book, a book", {}, None),  # it may become a book case
        ("There is a chair, a book, a book,", {}, "There is a chair, a book."),
        ("There is a chair, a lamp, and a chair.", {}, "There is a chair, a lamp."),
        ("A coffee table, a table,", {}, None),
        ("A shelf on the wall on the wall on the wall on", {}, "A shelf on the wall."),
        ("There is a bed, a lamp, a ta", {"at_token_limit": True}, "There is a bed, a lamp."),
        ("There is a bed by the window", {"at_token_limit": True}, "There is a bed by the window."),
    ],
)
def test_caption_is_one_sentence_without_repetition(text, state, caption):
    assert finalize_caption(text, **state) == caption


def test_end_tokens_are_suppressed_below_minimum_word_count():
    short = create_state("This is a small")
    assert [short.append_token([END, STOP, word], [9, 8, 1]) for word in (BED, LAMP, BED)] == [BED, LAMP, END]
    assert short.caption == "This is a small bed lamp."


def test_sampling_frequencies_match_softmax_with_temperature():
    random = np.random.default_rng(0)
    chosen = [create_state("A", random).append_token([BED, LAMP], [TEMPERATURE * np.log(3), 0]) for _ in range(2000)]
    assert chosen.count(BED) / 2000 == pytest.approx(0.75, abs=0.03)
