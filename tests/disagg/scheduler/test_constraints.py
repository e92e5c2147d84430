"""Grammars, allowed tokens and bad words, on a real scheduler and runner."""

import re
import threading
import time
from array import array
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from disagg.prompt import Prompt
from disagg.protocol import AddRequest, FirstToken, SamplingParams
from disagg.scheduler import constraints, grammar_pool, mask_jobs
from kv_transfer.messages import TransferDone
from tests.bare_engine import EOS, Engine
from tests.local_stack import SETTINGS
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


def hold_masks(monkeypatch, should_hold):
    """`should_hold(constraint, number)` is asked before each of a sequence's masks. Returns what lets them go."""
    released, compute = threading.Event(), constraints.TokenConstraint.compute_masks

    def held(constraint, *arguments):
        constraint.num_masks = getattr(constraint, "num_masks", 0) + 1
        if should_hold(constraint, constraint.num_masks):
            assert released.wait(60)
        return compute(constraint, *arguments)

    monkeypatch.setattr(constraints.TokenConstraint, "compute_masks", held)
    return released


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_a_mask_that_turns_slow_delays_only_its_own_sequence_and_changes_no_token(tiny, monkeypatch, family):
    def start():
        engine = Engine(tiny(family))
        for name in range(3):
            engine.add(name, grammar=GRAMMAR)
        engine.add(3, grammar=LLMatcher.grammar_from_regex("[a-z]{30}"))
        engine.add(4, stop_tokens=())
        return engine

    expected = start().run()
    released = hold_masks(monkeypatch, lambda constraint, number: constraint.grammar == GRAMMAR and number == 5)
    engine = start()
    engine.run(until=3)
    engine.run(until=4)
    assert all(len(engine.answers[name]) <= 4 for name in range(3))
    released.set()
    assert engine.run() == expected
    assert engine.scheduler.counters.prompt_tokens_computed == 5 * 20


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_masks_that_are_known_to_be_slow_are_ready_before_their_step(tiny, monkeypatch, family):
    expected = answers_of(Engine(tiny(family)), grammar=GRAMMAR)
    monkeypatch.setattr(mask_jobs, "IN_STEP_SECONDS", -1)
    monkeypatch.setattr(mask_jobs, "COMPILE_WAIT_SECONDS", 60)
    monkeypatch.setattr(mask_jobs.ConstraintManager, "_run_in_step", None)
    engine = Engine(tiny(family))
    assert answers_of(engine, grammar=GRAMMAR) == expected
    assert not engine.scheduler.counters.tokens_recomputed


def test_a_grammar_that_becomes_ready_while_a_step_is_planned_waits_for_its_block(tiny, monkeypatch):
    """The prompt fills its blocks exactly, so its first decode needs a new one."""
    compiled = hold_masks(monkeypatch, lambda _, number: number == 1)
    scheduler = Engine(tiny("llama")).scheduler
    job_done, grow_running = threading.Event(), scheduler.queues.grow_running
    scheduler.constraints.on_job_done = job_done.set
    params = SamplingParams(5, grammar=LLMatcher.grammar_from_regex("(?s:.*)"))
    scheduler.add_request(AddRequest(1, "", Prompt(array("i", [5] * 32).tobytes()), 32, params, receive_from="prefill"))
    scheduler.queues.admit_receivers()
    scheduler.transfers.on_report(TransferDone(1, 0))
    scheduler.handoffs.on_first_token(FirstToken(1, 70))

    def grow_and_finish_compiling(**options):
        may_schedule = grow_running(**options)
        compiled.set()
        assert job_done.wait(60)
        return may_schedule

    scheduler.queues.grow_running = grow_and_finish_compiling
    assert scheduler.schedule() is None
    [chunk] = scheduler.schedule().chunks
    assert (chunk.end, scheduler.sequences[1].blocks.capacity) == (33, 48)


def test_a_chunk_with_no_block_stops_the_engine(tiny):
    engine = Engine(tiny("llama"))
    engine.scheduler.queues.grow_running = lambda **_: True
    engine.add(0, stop_tokens=())
    with pytest.raises(RuntimeError, match="no KV block for token 32"):
        engine.run()
    assert len(engine.answers[0]) == 13


def test_idle_grammars_are_kept_up_to_a_size_and_each_serves_one_sequence_of_one_tenant():
    pool = grammar_pool.GrammarPool(None)
    for number in range(14):
        grammar = pool.take(str(number), "tenant")
        grammar.num_bytes = 20 << 20
        pool.give_back(grammar)
    assert pool.idle_bytes == 120 << 20
    assert pool.take("13", "another tenant") is not grammar
    assert [pool.take("13", "tenant") is grammar for _ in range(2)] == [True, False]


def test_a_grammar_that_outgrows_the_memory_for_all_ends_alone(tiny, undisturbed, monkeypatch):
    monkeypatch.setattr(mask_jobs, "MAX_GRAMMAR_BYTES", 8 << 20)
    monkeypatch.setattr(mask_jobs, "_resident_bytes", lambda: int(time.process_time() * 3e8))
    engine = Engine(tiny("llama"))
    engine.add(0, grammar=GRAMMAR)
    engine.add(1, grammar=LLMatcher.grammar_from_regex("[bc](a{1000}){600}"))  # it grows only after its first token
    assert engine.run()[0] == undisturbed[0]
    assert (len(engine.answers[1]), engine.reasons[1]) == (2, "grammar_too_costly")


def test_slow_grammars_give_up_their_slots_when_others_wait(tiny, monkeypatch):
    monkeypatch.setattr(mask_jobs, "SLOW_MASK_SECONDS", 0)
    engine = Engine(tiny("llama"), settings=replace(SETTINGS, max_num_seqs=4))
    for name in range(4):
        engine.add(name, grammar=LLMatcher.grammar_from_regex("[a-z]{39}"))
    engine.add(4, max_tokens=2)
    engine.run(until=4)
    assert engine.reasons.pop(4) == "length" and set(engine.reasons.values()) == {"grammar_too_costly"}


def test_only_the_grammars_near_the_head_of_the_queue_are_compiled(tiny):
    engine = Engine(tiny("qwen3-next"), settings=replace(SETTINGS, max_num_seqs=2))
    for name in range(30):
        engine.add(name, grammar=GRAMMAR, max_tokens=1)
    assert engine.constraints.num_uncompiled == 12
    engine.run()
    assert list(engine.reasons.values()) == ["length"] * 30


def test_a_grammar_that_is_slow_to_take_a_token_ends_its_sequence(tiny, monkeypatch):
    monkeypatch.setattr(constraints, "MAX_CONSUME_SECONDS", -1)
    engine = Engine(tiny("llama"))
    engine.add(0, grammar=GRAMMAR)
    assert (len(engine.run()[0]), engine.reasons[0]) == (3, "grammar_too_costly")


def test_a_sequence_that_exhausts_its_grammars_lexer_does_not_spoil_it_for_the_next(tiny):
    engine, grammar = Engine(tiny("llama")), LLMatcher.grammar_from_regex("b(a{1000}){6000}|c[0-9]{5}")
    tokenizer = engine.constraints._grammars._tokenizer
    for name, letter in enumerate("bc"):
        engine.add(name, grammar=grammar, logit_bias=((tokenizer.tokenize_str(letter)[0], 100),))
        engine.run()
    assert engine.reasons == {0: "no_token_fits", 1: "stop"}


def test_a_resumed_stream_goes_on_within_its_grammar(tiny, undisturbed):
    engine = Engine(tiny("llama"))
    for name, answer in undisturbed.items():
        engine.add(name, resumed=answer[: 2 + 3 * name], grammar=GRAMMAR)
    assert engine.run() == undisturbed


def test_a_grammar_that_is_still_compiling_holds_up_nobody(tiny, undisturbed, monkeypatch):
    engine, compiled = Engine(tiny("llama")), hold_masks(monkeypatch, lambda _, number: number == 1)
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
    assert engine.reasons == {0: "stop", 1: "no_token_fits"}
    assert engine.scheduler.cache.num_free_blocks == 100
