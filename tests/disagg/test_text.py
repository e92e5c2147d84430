from hypothesis import given
from hypothesis import strategies as st

from disagg.router.api.detokenizer import Detokenizer, StopStrings

WORDS = st.text("ab", max_size=4)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")), st.text("aé", max_size=5))
def test_a_character_is_shown_only_once_it_is_whole(text, prompt):
    words = Detokenizer(lambda tokens: bytes(tokens).decode(errors="replace"), list(prompt.encode()))
    assert [shown for byte in text.encode() if (shown := words.push(byte))] == list(text)


def test_a_space_that_depends_on_the_token_before_is_kept():
    pieces = [" Hello", " there", ""]
    words = Detokenizer(lambda tokens: "".join(pieces[token] for token in tokens).removeprefix(" "), [0])
    assert [words.push(token) for token in (1, 2, 0)] == [" there", "", " Hello"]


@given(st.lists(WORDS, min_size=1), st.lists(WORDS.filter(bool), max_size=3))
def test_stop_strings_are_found_however_the_text_is_cut(pieces, stops):
    whole, shown, stopper = "".join(pieces), "", StopStrings(stops, keep_stop=False)
    for place, piece in enumerate(pieces, 1):
        text, stopped = stopper.push(piece, armed=True, last=place == len(pieces))
        shown += text
        if stopped:
            break
    found = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    assert (shown, stopped) == (whole[: min(found)[1]] if found else whole, bool(found))
