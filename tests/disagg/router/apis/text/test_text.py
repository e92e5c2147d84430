import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from disagg.router.apis.structured.stop_strings import StopStringMatcher
from disagg.router.apis.text.detokenizer import MAX_PENDING_TOKENS, IncrementalDetokenizer
from disagg.router.apis.text.tokenizer import ModelTokenizer
from tests.tiny_models import VOCAB

WORDS = st.text("ab", max_size=4)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")), st.text("aé", max_size=5))
def test_a_character_is_shown_only_once_it_is_whole(text, prompt):
    detokenizer = IncrementalDetokenizer(lambda tokens: bytes(tokens).decode(errors="replace"), list(prompt.encode()))
    assert [shown for byte in text.encode() if (shown := detokenizer.push(byte))] == list(text)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return ModelTokenizer(tiny("llama"), VOCAB, trust_remote_code=False)


@given(st.lists(st.integers(0, VOCAB - 1), max_size=5), st.lists(st.integers(0, VOCAB - 1)))
def test_cached_texts_change_nothing(tokenizer, prompt, tokens):
    cached, plain = tokenizer.detokenizer(prompt), IncrementalDetokenizer(tokenizer.decode, prompt)
    assert [*map(cached.push, tokens), cached.flush()] == [*map(plain.push, tokens), plain.flush()]


def test_a_space_that_depends_on_the_token_before_is_kept():
    pieces = [" Hello", " there", ""]
    detokenizer = IncrementalDetokenizer(
        lambda tokens: "".join(pieces[token] for token in tokens).removeprefix(" "), [0]
    )
    assert [detokenizer.push(token) for token in (1, 2, 0)] == [" there", "", " Hello"]


def test_invalid_bytes_neither_end_a_stream_nor_pile_up():
    tokenizer = Tokenizer(models.BPE({"<0x0A>": 0, "<0xE2>": 1, "word": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    detokenizer = IncrementalDetokenizer(tokenizer.decode)
    assert [detokenizer.push(token) for token in (0, 1, 2)] == ["\n", "", "\ufffdword"]

    shown = "".join(detokenizer.push(1) for _ in range(MAX_PENDING_TOKENS + 3))
    assert (shown, detokenizer.flush()) == ("\ufffd" * MAX_PENDING_TOKENS, "\ufffd" * 3)


@given(st.lists(WORDS, min_size=1), st.lists(WORDS.filter(bool), max_size=3))
def test_stop_strings_are_found_however_the_text_is_cut(pieces, stops):
    whole, shown, stopper = "".join(pieces), "", StopStringMatcher(stops, include_stop=False)
    for place, piece in enumerate(pieces, 1):
        text, stopped = stopper.push(piece, may_stop=True, is_last=place == len(pieces))
        shown += text
        if stopped:
            break
    found = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    assert (shown, stopped) == (whole[: min(found)[1]] if found else whole, bool(found))
