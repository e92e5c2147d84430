"""An engine that reads shared prefixes once gives the same answers. Without a GPU, its kernels are interpreted."""

import pytest
import torch

from disagg.core.lockstep import Lockstep
from disagg.kernels import gpu
from disagg.runner import dual_batch
from disagg.runner.batch import BatchShape
from disagg.runner.forward import GraphForward, capture_graphs
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.plan import Chunk, SharedPrefix, StepPlan
from disagg.scheduler.speculation import DraftPolicy
from tests.answers import assert_greedy_like_transformers
from tests.bare_engine import Engine
from tests.disagg.runner.test_adapters import three_adapters
from tests.disagg.runner.test_graph_shapes import CHANGES
from tests.disagg.runner.test_parallel_graphs import agreed
from tests.disagg.scheduler.test_scheduler import always_sharing
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the test of whole deployments")
SMALL = replace(SETTINGS, block_size=4, max_num_seqs=4, max_num_batched_tokens=64)
SHARING = replace(SMALL, device="cuda")  # for the scheduler; the tensors stay on the CPU
# The first two are samples of one prompt.
PROMPTS = [random_prompt(8) + random_prompt(5, seed) for seed in (1, 1, 2, 3, 4)]


@pytest.fixture
def steps(monkeypatch):
    """For each step whose kernels read a prefix once: its plan, and whether it replayed a graph."""
    seen, prepare = [], ModelRunner.prepare

    def recording(runner, plan):
        step = prepare(runner, plan)
        if plan.shared_prefixes:
            batch = step.forward.batch
            assert (batch.halves.first if batch.halves else batch).attention[0].shared
            seen.append((plan, isinstance(step.forward, GraphForward)))
        return step

    monkeypatch.setattr(ModelRunner, "prepare", recording)
    with always_sharing():
        yield seen


def answers(engine, max_tokens=4, **options):
    """The last prompt waits for a batch slot, and so runs beside decodes."""
    if engine.scheduler.cache.groups.snapshot_group is not None:  # it takes two prompts to leave a snapshot
        for name in (8, 9):
            engine.add(name, prompt=random_prompt(8) + random_prompt(2, name), max_tokens=1)
            engine.run()
    for name, prompt in enumerate(PROMPTS):
        engine.add(name, prompt=prompt, max_tokens=max_tokens if name < 3 else 2, stop_tokens=(), **options)
    return engine.run()


@torch.inference_mode()
def capture_sharing_graphs(runner, monkeypatch):
    from tests.cpu_graphs import use_recorded_graphs

    use_recorded_graphs(monkeypatch)
    shapes = [shape for shape in runner.graph_shapes() if shape.shares_prefixes]
    num_layers = len(runner._layer_caches)
    runner._graphs = capture_graphs(shapes, runner._layout, runner._start_forward, num_layers, runner.in_lockstep)


@interpreted
@pytest.mark.parametrize(
    ("family", "has_graphs"),
    [("llama", True), *(pytest.param(each, False, marks=pytest.mark.slow) for each in ("gpt-oss", "qwen3.5"))],
)
def test_nested_prefixes_in_decode_and_mixed_steps(tiny, monkeypatch, steps, family, has_graphs):
    folder = tiny(family, **CHANGES.get(family, {}))
    engine = Engine(folder, 60, SHARING, kernels=gpu)
    if has_graphs:
        capture_sharing_graphs(engine.runner, monkeypatch)
    assert answers(engine) == answers(Engine(folder, 60, SMALL))
    assert {(plan.only_decodes, is_graph) for plan, is_graph in steps} == {(True, has_graphs), (False, has_graphs)}
    assert family != "llama" or any(prefix.start for plan, _ in steps for prefix in plan.shared_prefixes)


@interpreted
@pytest.mark.slow
def test_accepted_drafts_move_only_a_sequences_own_keys(tiny, monkeypatch, steps):
    monkeypatch.setattr(DraftPolicy, "choose", lambda self, load: 2)
    folder, options = tiny("llama", **CHANGES["llama"]), dict(max_tokens=8, allowed_token_ids=(5, 6))
    engine = Engine(folder, 60, replace(SHARING, speculate="ngram"), kernels=gpu)
    assert answers(engine, **options) == answers(Engine(folder, 60, SMALL), **options)
    assert engine.scheduler.counters.draft_tokens_accepted > 2
    assert any(chunk.max_lead for plan, _ in steps for chunk in plan.chunks)


@interpreted
@pytest.mark.slow
def test_each_half_of_a_dual_batch_shares_among_its_own_decodes(tiny, monkeypatch, steps):
    monkeypatch.setattr(dual_batch, "MIN_SPLIT_TOKENS", 4)
    folder = tiny("mixtral", num_hidden_layers=1)
    engine = Engine(folder, 60, replace(SHARING, dual_batch_overlap=True), kernels=gpu)
    engine.runner.in_lockstep = True
    capture_sharing_graphs(engine.runner, monkeypatch)
    lockstep, schedule = Lockstep(0), engine.scheduler.schedule
    engine.scheduler.schedule = lambda: lockstep.next_plan(schedule)
    assert answers(engine) == answers(Engine(folder, 60, SMALL))
    assert all(graph.shape.halves for graph in engine.runner._graphs) and any(is_graph for _, is_graph in steps)


@interpreted
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match")
def test_a_prefix_is_shared_only_among_the_sequences_of_one_adapter(tiny, tmp_path, monkeypatch, steps):
    folder, options = tiny("llama", **CHANGES["llama"]), dict(max_loras=1, max_lora_rank=16)
    adapter = next(iter(three_adapters(folder, tmp_path)[1].values()))
    sharing = Engine(folder, 60, replace(SHARING, **options), kernels=gpu, adapters=[adapter])
    plain = Engine(folder, 60, replace(SMALL, **options), adapters=[adapter])
    capture_sharing_graphs(sharing.runner, monkeypatch)
    for engine in (sharing, plain):
        for name, digest in enumerate(["", "", adapter.digest, adapter.digest]):
            prompt = PROMPTS[1 + name % 2]
            engine.add(name, prompt=prompt, adapter=digest, max_tokens=5, temperature=0, stop_tokens=())
        engine.run()
    assert sharing.answers == plain.answers and plain.answers[0] != plain.answers[2]
    assert {frozenset(each.ids) for plan, _ in steps for each in plan.shared_prefixes} == {
        frozenset({0, 1}),
        frozenset({2, 3}),
    }
    assert all(is_graph for _, is_graph in steps)


def test_a_rank_in_lockstep_takes_the_graph_that_its_peer_needs(tiny):
    runner = Engine(tiny("mixtral"), 8, SHARING).runner
    runner.in_lockstep = True
    runner._graphs = [type("Graph", (), dict(shape=shape)) for shape in runner.graph_shapes()]
    plain = StepPlan((Chunk(0, 20, 1, True), Chunk(1, 20, 1, True)))
    sharing = StepPlan(plain.chunks, shared_prefixes=(SharedPrefix((0, 1), 0, 16),))
    first, second = (runner._find_lockstep_graph(agreed(*plans)) for plans in ((plain, sharing), (sharing, plain)))
    assert first is second and first.shape.shares_prefixes
    assert not runner._find_lockstep_graph(agreed(plain, plain)).shape.shares_prefixes


@pytest.mark.parametrize("max_num_seqs", [3, 100, 256])
def test_fewer_graphs_with_prefixes_hold_every_step_that_the_others_do(tiny, max_num_seqs):
    settings = replace(SHARING, max_num_seqs=max_num_seqs, max_num_batched_tokens=1400, max_model_len=64)
    shapes = Engine(tiny("llama"), 8, settings).runner.graph_shapes()
    sharing = [shape for shape in shapes if shape.shares_prefixes]
    assert len(sharing) < len(shapes) / 3
    for shape in shapes:
        needed = BatchShape(**vars(shape) | dict(shares_prefixes=True))
        assert shape.num_decodes < 2 or any(each.holds(needed) for each in sharing)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gpt-oss", {}), ("llama", dict(speculate="ngram")), ("llama", dict(tp=2)), ("llama", dict(pp=2))],
)
def test_a_deployment_on_the_gpu_matches_transformers(tiny, steps, family, options):
    prompts = [random_prompt(320) + random_prompt(40 + 90 * (n // 2), n // 2) for n in range(8)]
    settings = dict(device="cuda", max_num_batched_tokens=64, max_num_seqs=8)
    with local_stack(tiny(family), {"colocated-0": options}, **settings) as stack:
        assert_greedy_like_transformers(stack, tiny(family), prompts, max_tokens=30)
    assert {plan.only_decodes for plan, _ in steps} == {True, False}
