"""A step in two halves gives the answers of a whole one, whatever the other ranks have to do."""

from array import array
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.core import lockstep
from disagg.kernels import reference
from disagg.kernels.interface import QuerySpan
from disagg.layers.attention import Attention
from disagg.layers.context import Communicator, InFlight
from disagg.layers.feed_forward import Experts
from disagg.models import parse_config
from disagg.protocol import SamplingParams
from disagg.runner import dual_batch, forward
from disagg.runner.dual_batch import DualBatchBuilder
from disagg.runner.forward import CapturedPass, DualBatchForward, GraphForward, graph_inputs
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.halves import half_tokens, split_chunks
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan
from disagg.scheduler.scheduler import Scheduler
from tests.answers import assert_greedy_like_transformers
from tests.disagg.layers.test_expert_parallel import on_each_rank
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace
from tests.tiny_models import reference_logprobs

OVERLAP = dict(expert_parallel=True, dual_batch_overlap=True)
CPU = torch.device("cpu")


@pytest.fixture
def always_split(monkeypatch):
    """Returns the lengths of the halves of each step that is split."""
    for module in (dual_batch, lockstep):
        monkeypatch.setattr(module, "MIN_SPLIT_TOKENS", 1)
    halves, prepare = [], ModelRunner.prepare

    def noting(runner, plan):
        step = prepare(runner, plan)
        if isinstance(step.forward, DualBatchForward):
            halves.append(tuple(StepPlan(half).num_tokens for half in split_chunks(plan.chunks)))
        return step

    monkeypatch.setattr(ModelRunner, "prepare", noting)
    return halves


@given(st.integers(0, 5), st.lists(st.integers(2, 9), max_size=4))
def test_the_halves_have_every_token_once_and_in_order(num_decodes, prompts):
    chunks = tuple(Chunk(index, 7, length, True) for index, length in enumerate([1] * num_decodes + prompts))
    first, second = split_chunks(chunks)

    def tokens(chunks):
        return [
            (each.id, at, each.sample and at == each.end - 1) for each in chunks for at in range(each.start, each.end)
        ]

    assert tokens(first + second) == tokens(chunks)
    assert sum(chunk.num_tokens == 1 for chunk in first + second) == num_decodes
    assert len(tokens(second)) <= len(tokens(first)) == half_tokens(StepPlan(chunks)) <= len(tokens(chunks)) / 2 + 2


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek-v4", dict(dp=3)),
        pytest.param("glm5", dict(dp=2, pp=2), marks=pytest.mark.slow),
        pytest.param("qwen3-next", dict(dp=2), marks=pytest.mark.slow),
        pytest.param("gemma4-moe", dict(dp=2, tp=2), marks=pytest.mark.slow),
        pytest.param("gpt-oss", dict(dp=4), marks=pytest.mark.slow),
        pytest.param("granite-moe", dict(dp=2), marks=pytest.mark.slow),
    ],
)
def test_an_idle_rank_a_rank_with_one_token_and_an_odd_budget(tiny, always_split, family, sizes):
    """Halves of 66 tokens are dispatched, and shorter ones padded."""
    with local_stack(tiny(family), {"colocated-0": sizes | OVERLAP}, max_num_batched_tokens=131) as stack:
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(134)], max_tokens=2)
        assert {(66, 65), (3, 0), (1, 0), (0, 0)} <= set(always_split)
        assert_greedy_like_transformers(
            stack, tiny(family), [random_prompt(n) for n in (1, 2, 9, 70, 200)], max_tokens=4
        )
        stack.wait_until_idle()


def test_a_token_that_reads_blocks_of_the_same_step_keeps_the_step_whole(tiny, monkeypatch, always_split):
    schedule = Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda self: None if len(self.waiting) == 1 else schedule(self))
    with local_stack(tiny("mixtral"), {"colocated-0": dict(dp=2, **OVERLAP)}) as stack:
        assert_greedy_like_transformers(stack, tiny("mixtral"), [random_prompt(65)] * 2, route="colocated-0/0")
        assert stack.total("prompt_tokens_cached") == 64 and always_split


def new_runner(folder, ep, **changes):
    settings = replace(SETTINGS, dp=ep.size, **OVERLAP, **changes)
    model = parse_config(read_config(str(folder))).build(settings, Communicator(), ep)
    model.load(SafetensorsLoader(folder, CPU), reference)
    return ModelRunner(model, CacheGroups(model.cache_specs, settings), 20, settings, CPU)


def prompts_plan(prompts, **agreed):
    """Each has a block of its own."""
    new = [NewSequence(n, array("i", each).tobytes(), len(each), SamplingParams(9)) for n, each in enumerate(prompts)]
    chunks = [Chunk(n, 0, len(each), True, (array("i", [n + 1]).tobytes(),)) for n, each in enumerate(prompts)]
    return StepPlan(tuple(chunks), tuple(new), **agreed)


@torch.inference_mode()
def test_each_exchange_has_the_other_halfs_work_to_hide_behind(tiny, monkeypatch):
    log = []

    def started(result):
        work_before = len(log)
        return InFlight(lambda: True, lambda: hidden.append(log[work_before:]) or result)

    hidden, ep = [], Communicator()
    ep.start_all_gather, ep.start_reduce_scatter = lambda x: started(x[None]), lambda x: started(x[0])
    for module, method in ((Attention, "add_and_norm"), (Experts, "__call__")):

        def noting(*given, call=vars(module)[method], name=module.__name__, **named):  # noqa: B008
            log.append(name)
            return call(*given, **named)

        monkeypatch.setattr(module, method, noting)
    new_runner(tiny("mixtral"), ep).run(prompts_plan([random_prompt(12)], dp_max_tokens=12, dp_half_tokens=6))
    one_layer = [["Attention"], ["Experts"], ["Experts"], ["Attention"]]
    assert hidden == [*(3 * one_layer)[:-1], []]


def pretend_capture(runner, shape):
    """Like a graph, it sees a step only through its buffer. The torch kernels also want the host's list of spans."""
    buffer = torch.zeros(DualBatchBuilder(runner._layout, ()).num_ints(shape), dtype=torch.int32)
    batch, hidden = graph_inputs(runner._layout, shape, buffer, True), torch.zeros(shape.num_tokens, 64)

    def replay():
        for part in batch.halves[:2] if batch.halves else [batch]:
            metadata = part.attention[0]
            vars(metadata).pop("blocks", None)  # which they keep
            metadata.spans[:] = [QuerySpan(*span) for span in metadata.sequences.tolist() if span[1]]
        running = runner._start_forward(batch)
        while not running.finished:
            running.advance()
        hidden.copy_(running.hidden)

    return CapturedPass(shape, [(SimpleNamespace(replay=replay), 0)], buffer, batch, hidden)


def test_graphs_of_two_halves_and_a_batch_past_the_largest(tiny, monkeypatch):
    monkeypatch.setattr(dual_batch, "MIN_SPLIT_TOKENS", 4)
    monkeypatch.setattr(forward, "MAX_DECODE_SIZE", 7)
    folder = tiny("mixtral")
    decodes_by_rank = [(9, 7, 5, 3, 2), (1, 1, 1, 1, 1), (0, 0, 0, 0, 0)]

    @torch.inference_mode()
    def run(ep, _):
        runner, counts = new_runner(folder, ep), decodes_by_rank[ep.rank]
        runner._graphs = [pretend_capture(runner, shape) for shape in runner.graph_shapes()]
        prompts = [random_prompt(3, (ep.rank, n)) for n in range(counts[0])]
        answers = runner.run(prompts_plan(prompts, dp_max_tokens=27)).result().token_ids
        kinds = []
        for position, (count, most) in enumerate(zip(counts, decodes_by_rank[0], strict=True), 3):
            chunks = tuple(Chunk(n, position, 1, True) for n in range(count))
            step = runner.prepare(
                StepPlan(chunks, dp_max_tokens=most, dp_all_decode=True, dp_half_tokens=-(-most // 2))
            )
            while not step.forward.finished:
                step.forward.advance()
            kinds.append((isinstance(step.forward, GraphForward), bool(step.forward.batch.halves)))
            for sequence, tokens in runner.sample(step).result().token_ids.items():
                answers[sequence] += tokens
        return kinds, [(prompts[sequence], answer) for sequence, answer in answers.items()]

    for kinds, answers in on_each_rank(3, "cpu", run):
        assert kinds == [(False, True), (True, True), (True, True), (True, True), (True, False)]
        for prompt, answer in answers:
            assert answer == reference_logprobs(folder, prompt, answer).argmax(1).tolist()
