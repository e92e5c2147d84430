"""Grammars, allowed tokens and bad words, on a real scheduler and runner."""

import re
import threading

import pytest
from llguidance import LLMatcher

from disagg.scheduler import constraints
from tests.bare_engine import EOS, Engine
from tests.tiny_models import VOCAB

PATTERN = r"(\[[a-f]{2,4}é[0-9]\]){3}"
GRAMMAR = LLMatcher.grammar_from_regex(PATTERN)


def answers_of(engine, **options):
    for name in range(6):
        engine.add(name, **options)
    return engine.run()


@pytest.fixture(scope="module")
def undisturbed(tiny):
    engine = Engine(tiny("llama"))
    answers = answers_of(engine, grammar=GRAMMAR)
    assert all(re.fullmatch(PATTERN, engine.decode(answer)) and answer[-1] == EOS for answer in answers.values())
    assert len(set(map(tuple, answers.values()))) == 6
    return answers


def test_preemption_changes_no_token(tiny, undisturbed):
    engine = Engine(tiny("llama"), num_blocks=8)
    assert answers_of(engine, grammar=GRAMMAR) == undisturbed
    assert engine.scheduler.counters.preemptions


def test_masks_that_miss_their_step_change_no_token(tiny, undisturbed, monkeypatch):
    monkeypatch.setattr(constraints, "STEP_BUDGET_SECONDS", 0)
    engine = Engine(tiny("llama"))
    assert answers_of(engine, grammar=GRAMMAR) == undisturbed
    assert engine.scheduler.counters.tokens_recomputed > 6
    assert engine.scheduler.counters.prompt_tokens_computed == 6 * 20


def test_a_resumed_stream_goes_on_within_its_grammar(tiny, undisturbed):
    engine = Engine(tiny("llama"))
    for name, answer in undisturbed.items():
        engine.add(name, resumed=answer[: 2 + 3 * name], grammar=GRAMMAR)
    assert engine.run() == undisturbed


def test_a_grammar_that_is_still_compiling_holds_up_nobody(tiny, undisturbed):
    engine, compiled = Engine(tiny("llama")), threading.Event()
    compile_grammar = engine.constraints._compile
    engine.constraints._compile = lambda grammar: compiled.wait(60) and compile_grammar(grammar)
    engine.add(0, grammar=GRAMMAR)
    engine.add(1)
    assert engine.run(until=1)[0] == []
    compiled.set()
    assert engine.run()[0] == undisturbed[0]


def test_min_tokens_yields_to_a_grammar_that_is_complete(tiny):
    engine = Engine(tiny("llama"))
    engine.add(0, grammar=LLMatcher.grammar_from_regex("a{1,5}"), min_tokens=30, top_p=0.5)
    assert (engine.decode(engine.run()[0]), engine.reasons[0]) == ("aaaaa", "stop")


def test_only_allowed_tokens_come_and_no_bad_word(tiny):
    answers = answers_of(Engine(tiny("llama")), allowed_token_ids=(7, 8, 9, 258), bad_words=((9,), (7, 8), (8, 8, 8)))
    texts = ["".join(map(str, answer)).replace("258", "x") for answer in answers.values()]
    assert all(re.fullmatch("[78x]{40}", text) and not re.search("78|888", text) for text in texts)
    assert all(any(near_miss in text for text in texts) for near_miss in ("87", "88", "7x8"))


def test_a_bad_word_with_a_token_that_the_model_lacks_forbids_nothing(tiny):
    plain, constrained = Engine(tiny("llama")), Engine(tiny("llama"))
    plain.add(0)
    (first, *_) = plain.run()[0]
    constrained.add(0, bad_words=((VOCAB,), (first, VOCAB + 100)))
    assert constrained.run() == plain.answers


@pytest.mark.parametrize("options", [dict(grammar="no grammar"), dict(grammar=GRAMMAR, allowed_token_ids=(5,))])
def test_a_sequence_with_no_possible_token_ends_alone(tiny, undisturbed, options):
    engine = Engine(tiny("llama"))
    engine.add(0, grammar=GRAMMAR)
    engine.add(1, **options)
    assert engine.run()[0] == undisturbed[0]
    assert engine.reasons == {0: "stop", 1: "error"}
    assert engine.scheduler.cache.num_free_blocks == 100
