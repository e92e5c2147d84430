"""Admission of large batches, which leaves room for the running sequences to grow."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams
from disagg.scheduler import kv_forecast
from disagg.scheduler.kv_forecast import HORIZON, MIN_FORECAST_BATCH, KVForecast
from disagg.scheduler.plan import StepResult
from disagg.scheduler.sequence import Sequence
from tests.disagg.scheduler.test_scheduler import EOS, make_scheduler

PROMPT_TOKENS, ANSWER_TOKENS, NUM_REQUESTS = 16, 48, 600


def request(name, length, max_tokens):
    prompt = Prompt(array("i", [name + 1] * length).tobytes())
    return AddRequest(name, "", prompt, length, SamplingParams(max_tokens, stop_tokens=(EOS,)))


def serve(max_tokens, forecast=None, ends_by_abort=False):
    """The cache holds 200 whole sequences, and twice as many prompts. Returns the preemptions and the largest batch."""
    scheduler = make_scheduler(200 * 16, block_size=4, max_num_seqs=1024, max_num_batched_tokens=1024)
    scheduler.queues.forecast = forecast or scheduler.queues.forecast
    for name in range(NUM_REQUESTS):
        scheduler.add_request(request(name, PROMPT_TOKENS, max_tokens))
    largest = 0
    while scheduler.sequences:
        plan = scheduler.schedule()
        largest = max(largest, len(plan.chunks))
        last = PROMPT_TOKENS + ANSWER_TOKENS - 1
        ending = {chunk.id for chunk in plan.chunks if chunk.end == last}
        stopping = () if ends_by_abort else ending
        tokens = {chunk.id: [EOS if chunk.id in stopping else 1] for chunk in plan.chunks if chunk.sample}
        scheduler.update(plan, StepResult(tokens))
        for name in ending:
            scheduler.abort(name)
    return scheduler.counters.preemptions, largest


def without_stops():
    forecast = KVForecast()
    forecast.record(10**9, is_stop=False)
    return forecast


def test_a_large_batch_fills_the_cache_with_few_preemptions(monkeypatch):
    preemptions, largest = serve(ANSWER_TOKENS, without_stops())
    assert preemptions < 5 and largest >= 185
    monkeypatch.setattr(kv_forecast, "MIN_FORECAST_BATCH", NUM_REQUESTS + 1)
    assert serve(ANSWER_TOKENS)[0] > 100


@pytest.mark.parametrize("ends_by_abort", [False, True])
def test_max_tokens_is_not_reserved_once_answers_are_seen_to_stop_sooner(ends_by_abort):
    """The router aborts a sequence when it finds a stop string."""
    assert serve(max_tokens=400, ends_by_abort=ends_by_abort)[1] > 200


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 2 * HORIZON)), min_size=1, max_size=8))
def test_without_stop_tokens_the_forecast_is_the_peak_of_stepping_to_the_end(kinds):
    sizes = kinds * MIN_FORECAST_BATCH
    sequences = [Sequence(request(0, *each), "", 16) for each in sizes]
    held = [sum(length + step for length, left in kinds if step <= left) for step in range(HORIZON + 1)]
    exact = (max(held) - held[0]) * MIN_FORECAST_BATCH
    assert without_stops().peak_growth(sequences) == pytest.approx(exact, abs=len(sizes))
    assert without_stops().peak_growth(sequences[: MIN_FORECAST_BATCH - 1]) == 0
