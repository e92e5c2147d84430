"""Drafts change how many steps an answer takes, and nothing else."""

import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from disagg.scheduler import mask_jobs, scheduler
from disagg.scheduler.cost_model import CostModel, StepLoad
from disagg.scheduler.drafter import MAX_DRAFT_TOKENS, NgramDrafter
from disagg.scheduler.speculation import best_draft_lengths
from tests.answers import together
from tests.bare_engine import Engine
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace
from topology.errors import Refused


def drafts_while_writing(prompt, answer):
    token_ids = array("i", prompt)
    drafter = NgramDrafter(token_ids)
    for token in answer:
        token_ids.append(token)
        yield [token for token, _ in drafter.propose()]


def test_drafts_grow_while_a_text_is_copied_and_shrink_when_it_is_not():
    text = list(range(100, 160))
    drafts = list(drafts_while_writing(text, text[:40]))
    assert all(draft == text[at + 1 :][: len(draft)] for at, draft in enumerate(drafts))
    assert (len(drafts[0]), len(drafts[-1])) == (0, MAX_DRAFT_TOKENS)

    noise = random.Random(0).choices(range(6), k=3000)
    assert sum(map(len, drafts_while_writing(noise[:2000], noise[2000:]))) < 200


@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=2, max_size=40))
def test_a_guess_always_follows_an_earlier_occurrence_of_the_last_tokens(tokens):
    token_ids = array("i", tokens[:1])
    drafter = NgramDrafter(token_ids)
    for token in tokens[1:]:
        token_ids.append(token)
        drafter.propose()
        ends = [end for end in range(3, len(token_ids)) if token_ids[end - 3 : end] == token_ids[-3:]]
        assert drafter._next in ends if ends else drafter._next is None


@pytest.mark.parametrize(("seconds_a_row", "expected"), [(1e-5, [2, 0, 1]), (2e-3, [2, 0, 0]), (2e-2, [0, 0, 0])])
def test_drafts_are_made_only_where_their_rows_pay(seconds_a_row, expected):
    cost_model = CostModel()
    for rows in (1, 3, 9):
        cost_model.record(StepLoad(rows), 0.005 + rows * seconds_a_row)
    proposals = [[(7, 0.9), (7, 0.8)], [], [(7, 0.4)]]
    assert best_draft_lengths(proposals, [0] * 3, 64, cost_model) == expected


class Oracle:
    """Drafts what a sequence will write, with mistakes. A real drafter would never guess a tiny model's samples."""

    def __init__(self, token_ids, answers):
        self.token_ids, self.random = token_ids, random.Random(0)
        (self.answer,) = [
            answer for name, answer in answers.items() if random_prompt(20, name) == token_ids[:20].tolist()
        ]

    def propose(self):
        ahead = self.answer[len(self.token_ids) - 20 :][:5]
        return [(self.random.choice([token] * 6 + [0, 70]), 0.9) for token in ahead]


@pytest.mark.parametrize(
    ("family", "num_blocks", "options"),
    [
        ("llama", 100, dict(presence_penalty=0, top_p=0.9, min_tokens=10, stop_tokens=tuple(range(9)))),
        ("llama", 7, dict(frequency_penalty=1.5, repetition_penalty=1.3, allowed_token_ids=tuple(range(60, 70)))),
        ("llama", 100, dict(allowed_token_ids=(7, 8, 9), bad_words=((7, 8), (8, 8, 8)))),
        ("llama", 100, dict(grammar=LLMatcher.grammar_from_regex(r"(\[[a-f]{2,4}é[0-9]\]){3}"))),
        ("llama", 100, dict(grammar=LLMatcher.grammar_from_regex("[A-E]{7}z"), allowed_token_ids=tuple(range(60)))),
        ("gpt-oss", 100, dict(max_tokens=70, temperature=0)),
    ],
)
def test_the_tokens_are_the_same_with_drafts(tiny, monkeypatch, family, num_blocks, options):
    def run(settings):
        engine = Engine(tiny(family), num_blocks, settings)
        monkeypatch.setattr(engine.scheduler.chunking.cost_model, "predict", lambda load: 1.0)
        for name in range(3):
            engine.add(name, **options)
        return engine.run(), engine.reasons, engine.scheduler

    expected, reasons, _ = run(SETTINGS)
    monkeypatch.setattr(scheduler, "NgramDrafter", lambda token_ids: Oracle(token_ids, expected))
    monkeypatch.setattr(mask_jobs, "DRAFT_SECONDS", 60)
    *got, speculating = run(replace(SETTINGS, speculate="ngram"))
    assert got == [expected, reasons]
    assert 0 < speculating.counters.draft_tokens_accepted < speculating.counters.draft_tokens
    assert bool(speculating.counters.preemptions) == (num_blocks == 7)
    assert speculating.cache.num_free_blocks == num_blocks


@pytest.mark.parametrize("decode", [dict(tp=2, block_size=5), dict(dp=2, expert_parallel=True)])
def test_a_repeating_answer_is_drafted_after_a_handoff(tiny, monkeypatch, decode):
    monkeypatch.setattr(CostModel, "predict", lambda self, load: 0.003)  # whatever else this machine is doing
    options = dict(max_tokens=80, logprobs=2, allowed_token_ids=[5, 6])
    prompts = [random_prompt(40, seed) for seed in range(3)]
    with local_stack(tiny("mixtral"), {"prefill-0": {}, "decode-0": dict(decode, speculate="ngram")}) as stack:
        got = together(lambda prompt: stack.complete(prompt, **options), prompts)
        assert stack.total("draft_tokens") > stack.total("draft_tokens_accepted") > 20
        for prompt, choice in zip(prompts, got, strict=True):
            expected = stack.complete(prompt, "prefill-0", **options)
            assert choice["token_ids"] == expected["token_ids"]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(
                expected["logprobs"]["token_logprobs"], abs=1e-4
            )
        stack.wait_until_idle()


def test_a_model_with_recurrent_state_is_refused(tiny):
    with (
        pytest.raises(Refused, match=r"--speculate .* Gated DeltaNet"),
        local_stack(tiny("qwen3.5"), speculate="ngram"),
    ):
        pass
