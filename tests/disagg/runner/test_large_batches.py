"""The head, sampling and logprobs take a large batch in slices."""

import pytest

from disagg.runner import outputs
from disagg.runner.forward import decode_shapes, mixed_shapes
from disagg.scheduler.graph_limits import MAX_DECODE_SIZE, max_lockstep_decodes, min_dispatch_tokens
from tests.bare_engine import Engine


def answers_and_logprobs(folder):
    engine, logprobs = Engine(folder), {}
    update = engine.scheduler.update

    def recording(plan, result):
        for name, (each,) in result.logprobs.items():
            logprobs.setdefault(name, []).extend([each.chosen, *(value for _, value in each.top)])
        update(plan, result)

    engine.scheduler.update = recording
    for name in range(7):
        allowed = dict(allowed_token_ids=tuple(range(10 * name, 10 * name + 5))) if name % 2 else {}
        engine.add(name, max_tokens=5, stop_tokens=(), logprobs=None if name == 4 else name % 3, **allowed)
    return engine.run(), logprobs


def test_slices_give_each_row_its_own_mask_penalties_and_logprobs(tiny, monkeypatch):
    expected, expected_logprobs = answers_and_logprobs(tiny("llama"))
    monkeypatch.setattr(outputs, "SAMPLES_AT_ONCE", 3)
    monkeypatch.setattr(outputs, "LOGPROBS_AT_ONCE", 2)
    answers, logprobs = answers_and_logprobs(tiny("llama"))
    assert answers == expected and all(token // 10 == name for name in (1, 3, 5) for token in answers[name])
    assert logprobs == {name: pytest.approx(each, abs=1e-4) for name, each in expected_logprobs.items()}
    assert set(logprobs) == {0, 1, 2, 3, 5, 6}


def test_graphs_cover_the_largest_batch_with_little_padding(tiny):
    sizes = [shape.num_tokens for shape in decode_shapes(4096)]
    for count in range(64, MAX_DECODE_SIZE + 1):
        assert min(size for size in sizes if size >= count) <= 1.125 * count
    mixed = mixed_shapes(1536, MAX_DECODE_SIZE, Engine(tiny("llama")).runner._layout)
    assert [shape.num_decodes for shape in mixed if shape.num_tokens == 1536] == [64, 256, MAX_DECODE_SIZE]


@pytest.mark.parametrize("num_ranks", [2, 4, 8, 64])
def test_no_decode_graph_is_large_enough_for_dispatch_which_waits_on_the_host(num_ranks):
    assert max_lockstep_decodes(num_ranks) < min_dispatch_tokens(num_ranks)
