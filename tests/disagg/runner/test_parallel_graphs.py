"""Graphs on pipeline stages, and graphs with prompts under sharded experts. The ranks are stepped by hand."""

from array import array
from functools import partial

import pytest
import torch
from msgspec.structs import replace as replace_fields

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.core.lockstep import Lockstep
from disagg.kernels import gpu
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.protocol import SamplingParams
from disagg.runner import dual_batch, forward
from disagg.runner.forward import GraphForward, capture_graphs
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.graph_limits import LONG_CONTEXT, min_dispatch_tokens
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan
from disagg.worker.distributed import serve_store
from tests.local_stack import SETTINGS, random_prompt, replace
from tests.parallel_ranks import DEVICES
from tests.spawned_ranks import LOOPBACK, in_processes, run_plans
from tests.tiny_models import reference_logprobs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LAYOUTS = {
    "tp": ("llama", dict(tp=2)),
    "pp": ("llama", dict(pp=2)),
    "padded-experts": ("mixtral", dict(dp=2, expert_parallel=True)),
    "dispatch": ("mixtral", dict(dp=2, expert_parallel=True, enforce_eager=True)),
}


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    monkeypatch.setattr(forward, "MAX_UNSPLIT_TOKENS", 16)  # so that graphs with prompts come in pieces
    if DEVICE.type == "cpu":
        from tests.cpu_graphs import use_recorded_graphs

        use_recorded_graphs(monkeypatch)
    with torch.inference_mode():
        yield


def new_runner(folder, stage=0, in_lockstep=False, **changes):
    settings = replace(SETTINGS, device=DEVICE.type, max_num_seqs=4, max_num_batched_tokens=64, **changes)
    model = parse_config(read_config(str(folder))).build(settings, Communicator(), Communicator(), stage)
    model.load(SafetensorsLoader(folder, DEVICE), gpu)
    runner = ModelRunner(model, CacheGroups(model.cache_specs, settings, model.stage_starts), 8, settings, DEVICE)
    runner.in_lockstep = in_lockstep
    shapes = [shape for shape in runner.graph_shapes() if shape.num_tokens == 4 or shape.num_decodes == 4]
    runner._graphs = capture_graphs(shapes, runner._layout, runner._start_forward, len(model.layers), in_lockstep)
    return runner


def run_step(stages, plan):
    """Passes the hidden states on as the executor does. Returns each sequence's new tokens."""
    sent = None
    for runner in stages:
        step = runner.prepare(plan)
        assert isinstance(step.forward, GraphForward)
        num_rows = max(1, plan.num_tokens)
        if sent is not None:
            step.forward.hidden[:num_rows] = sent
        while not step.forward.finished:
            step.forward.advance()
        sent = step.forward.hidden[:num_rows].clone()
    pending = runner.sample(step)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return pending.result().token_ids


def agreed(*plans):
    """The first plan, once its rank has heard of the others."""
    own, *others = (Lockstep(len(plans) - 1) for _ in plans)
    for other, received, plan in zip(others, own.received, plans[1:], strict=True):
        other.next_plan(lambda plan=plan: plan)
        received.extend(other.take_announcements())
    return own.next_plan(lambda: plans[0])


def conversation(folder, has_stages):
    """Plans, and the tokens that each must give. Three prompts arrive in turn, beside the decodes of earlier ones."""
    prompts, answers, steps = [random_prompt(length) for length in (11, 3, 7)], {}, []
    for index in range(5):
        chunks = [
            Chunk(n, len(prompts[n]) + len(answer) - 1, 1, True, accepted_tokens=tuple(answer[-1:]) * has_stages)
            for n, answer in answers.items()
        ]
        new = []
        for prompt in prompts[index : index + 1]:
            new.append(NewSequence(index, array("i", prompt).tobytes(), len(prompt), SamplingParams(9)))
            chunks.append(Chunk(index, 0, len(prompt), True, (array("i", [index + 1]).tobytes(),)))
            answers[index] = []
        for n, answer in answers.items():
            answer.append(int(reference_logprobs(folder, prompts[n], [*answer, 0])[-1].argmax()))
        steps.append((StepPlan(tuple(chunks), tuple(new)), {n: answer[-1:] for n, answer in answers.items()}))
    return steps


def check_answers(folder, stages, complete_plan=lambda plan: plan):
    for plan, expected in conversation(folder, len(stages) > 1):
        assert run_step(stages, complete_plan(plan)) == expected


@pytest.mark.parametrize("pp", [1, 2])
def test_large_graphs_write_their_outputs_to_one_tensor(tiny, monkeypatch, pp):
    monkeypatch.setattr(forward, "MAX_OWN_OUTPUT_ROWS", 3)
    folder = tiny("llama", num_hidden_layers=2)
    stages = [new_runner(folder, stage, pp=pp) for stage in range(pp)]
    for runner in stages:
        assert len(runner._graphs) > 1 and len({graph.hidden.data_ptr() for graph in runner._graphs}) == 1
    check_answers(folder, stages)


def on_gpu_or_slow(test):
    return pytest.mark.gpu(test) if DEVICE.type == "cuda" else pytest.mark.slow(test)


@on_gpu_or_slow
def test_three_stages(tiny):
    check_answers(tiny("llama"), [new_runner(tiny("llama"), stage, pp=3) for stage in range(3)])


@on_gpu_or_slow
def test_sharded_experts_beside_a_rank_with_a_longer_prompt(tiny):
    runner, other = new_runner(tiny("mixtral"), in_lockstep=True), StepPlan((Chunk(0, 0, 40, True),))
    assert run_step([runner], agreed(StepPlan(), other)) == {}
    check_answers(tiny("mixtral"), [runner], lambda plan: agreed(plan, other))


@on_gpu_or_slow
def test_a_later_stage_splits_a_padded_batch_in_two(tiny, monkeypatch):
    """Three decodes fill a graph of six as two halves of three, so the first half ends in padding."""
    monkeypatch.setattr(dual_batch, "MIN_SPLIT_TOKENS", 4)
    shape = dual_batch.split_shape(forward.BatchShape(6, num_decodes=6, num_samples=6, num_sequences=6))
    folder, stages = tiny("mixtral"), []
    for stage in range(2):
        stages.append(runner := new_runner(folder, stage, in_lockstep=True, pp=2))
        runner._graphs[:1] = capture_graphs([shape], runner._layout, runner._start_forward, 2 - stage, True)
    check_answers(folder, stages, lambda plan: agreed(plan, StepPlan()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_processes(tiny, device, layout):
    """With sharded experts, the second rank is a step behind the first, so each is idle once."""
    family, changes = LAYOUTS[layout]
    folder, store, collectives = tiny(family), serve_store(LOOPBACK), "nccl" if device == "cuda" else "gloo"
    settings = replace(SETTINGS, device=device, collectives=collectives, max_num_seqs=4, max_num_batched_tokens=16)
    settings = replace(settings, **changes)
    plans, expected = map(list, zip(*conversation(folder, settings.pp > 1), strict=True))
    plans_by_rank, expected_by_rank = [plans, plans], [[{}] * len(plans) if settings.pp > 1 else expected, expected]
    if settings.expert_parallel:
        pairs = list(zip([*plans, StepPlan()], [StepPlan(), *plans], strict=True))
        plans_by_rank = [[agreed(*pair) for pair in pairs], [agreed(*pair[::-1]) for pair in pairs]]
        expected_by_rank = [[*expected, {}], [{}, *expected]]
    ranks = [partial(run_plans, folder, settings, store.port, *each) for each in enumerate(plans_by_rank)]
    has_graphs = device == "cuda" and not settings.enforce_eager
    assert in_processes("spawn", ranks) == [[(tokens, has_graphs) for tokens in own] for own in expected_by_rank]


def test_one_rank_that_suits_no_graph_makes_all_run_eagerly():
    decodes, prompt = tuple(Chunk(n, 5, 1, True) for n in range(3)), Chunk(9, 0, 20, True)
    assert agreed(StepPlan((prompt,)), StepPlan(decodes), StepPlan((decodes[0], prompt))).dp_max_decodes == 3
    for other in (
        StepPlan((prompt,) * 9),
        StepPlan((replace_fields(prompt, start=LONG_CONTEXT),)),
        StepPlan((replace_fields(prompt, num_prompt_logprobs=1),)),
        StepPlan(decodes, num_drafts=2),
    ):
        assert agreed(StepPlan((prompt,)), other).dp_max_decodes is None


@pytest.mark.parametrize("dp", [2, 3, 8, 16])
def test_no_step_that_a_graph_could_hold_is_dispatched_under_nccl(tiny, dp):
    settings = replace(SETTINGS, dp=dp, expert_parallel=True, max_num_seqs=1024, max_num_batched_tokens=8192)
    model = parse_config(read_config(str(tiny("mixtral")))).build(settings, Communicator(), Communicator(0, 2))
    model.load(SafetensorsLoader(tiny("mixtral"), DEVICE), gpu)
    shapes = ModelRunner(model, CacheGroups(model.cache_specs, settings), 1, settings, DEVICE).graph_shapes()
    assert any(shape.has_prompts for shape in shapes)
    assert max(shape.num_tokens for shape in shapes) < min_dispatch_tokens(dp)
