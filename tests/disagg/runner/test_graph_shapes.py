"""A CUDA graph sees a step only through one buffer, padded to the graph's shape.

Here a stand-in for each graph does the same with the Triton kernels, so this holds even where there is no GPU.
"""

from array import array
from types import SimpleNamespace

import pytest
import torch

from disagg.cache.groups import CacheGroups
from disagg.cache.manager import CacheManager
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.kernels import gpu
from disagg.kernels.gpu import indexer, sparse
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams, TokenOutput
from disagg.runner.batch import BatchBuilder
from disagg.runner.forward import CapturedPass, GraphForward, decode_shapes, launch_bound_tokens
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from disagg.scheduler.speculation import DraftPolicy
from tests.bare_engine import Engine
from tests.local_stack import SETTINGS, random_prompt, replace
from tests.tiny_drafters import Mtp, reference_drafts
from tests.tiny_models import reference_logprobs

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_gpu.py replays real graphs")
CHANGES = {  # the interpreter is slow, so the prompts are short
    "llama": dict(num_hidden_layers=2),
    "qwen3.5": dict(
        linear_num_key_heads=1, linear_num_value_heads=1, num_hidden_layers=2,
        layer_types=None, full_attention_interval=2,
    ),
    "glm5": dict(index_topk=32, num_hidden_layers=2, index_topk_pattern="FS"),
    "deepseek-v4": dict(index_topk=8, num_hidden_layers=2, compress_ratios=(128, 4), compress_rate_hca=32),
}  # fmt: skip


def pretend_capture(runner, shape, replayed):
    buffer = torch.zeros(runner._layout.sections(shape)[-1].stop, dtype=torch.int32)
    batch = BatchBuilder(runner._layout, chunks=()).view(buffer, shape, shape.has_prompts, 0)
    hidden = runner._model.embed(torch.zeros(shape.num_samples, dtype=torch.int32))

    def replay():
        forward = runner._start_forward(batch)
        while not forward.finished:
            forward.advance()
        hidden.copy_(forward.hidden)
        replayed.append(shape)

    return CapturedPass(shape, [(SimpleNamespace(replay=replay), 0)], buffer, batch, hidden)


def test_a_narrower_rank_has_graphs_for_longer_mixed_steps():
    ranks = [(8192, 1), (4096, 1), (8192, 8), (2048, 1), (4096, 1, True)]
    assert [launch_bound_tokens(*rank) for rank in ranks] == [1536, 1536, 3072, 4096, 2048]


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3.5", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt-oss", "glm5", "deepseek-v4"))],
)
@torch.inference_mode()
def test_decodes_beside_a_prompt_in_padded_shapes(tiny, monkeypatch, family):
    for module in (indexer, sparse):
        monkeypatch.setattr(module, "TARGET_PROGRAMS", 8)
    folder, device = tiny(family, **CHANGES.get(family, {})), torch.device("cpu")
    settings = replace(SETTINGS, max_num_seqs=4, max_num_batched_tokens=64)
    model = parse_config(read_config(str(folder))).build(settings, Communicator(), Communicator())
    model.load(SafetensorsLoader(folder, device), gpu)
    groups = CacheGroups(model.cache_specs, settings)
    runner, replayed = ModelRunner(model, groups, 20, settings, device), []
    runner._graphs = [pretend_capture(runner, each, replayed) for each in runner.graph_shapes()]
    scheduler = Scheduler(settings, CacheManager(groups, 20, True), ConstraintManager(folder, runner.vocab_size))

    prompts = [random_prompt(5), random_prompt(41), random_prompt(7)]
    arrivals = list(enumerate(prompts))
    while arrivals or scheduler.sequences:
        if arrivals:
            index, prompt = arrivals.pop(0)
            params = SamplingParams(4 - index, logprobs=0)
            scheduler.add_request(AddRequest(index, "", Prompt(array("i", prompt).tobytes()), len(prompt), params))
        step = runner.prepare(scheduler.schedule())
        assert isinstance(step.forward, GraphForward)
        step.forward.advance()
        scheduler.update(step.plan, runner.sample(step).result())

    assert [(bool(each.num_decodes), each.has_prompts) for each in replayed] == [
        (False, True),
        (True, True),
        (True, True),
        (True, False),
    ]
    for index, prompt in enumerate(prompts):
        outputs = [each for each in scheduler.outbox.messages[""] if isinstance(each, TokenOutput) and each.id == index]
        expected = reference_logprobs(folder, prompt, [each.token for each in outputs]).max(1)
        assert [each.token for each in outputs] == expected.indices.tolist()
        assert [each.logprobs.chosen for each in outputs] == pytest.approx(expected.values.tolist(), abs=1e-3)


def pretend_capture_piece(layout, shape, run):
    buffer = torch.zeros(layout.sections(shape)[-1].stop, dtype=torch.int32)
    batch = BatchBuilder(layout, chunks=()).view(buffer, shape, False, 0)
    return CapturedPass(shape, [(SimpleNamespace(replay=lambda: run(batch)), 1)], buffer, batch, buffer)


@pytest.mark.slow
@torch.inference_mode()
def test_drafts_in_padded_shapes(tiny, tmp_path, monkeypatch):
    """The MTP layer's drafts are checked, and then replaced by partly right ones, so that the sequences have leads."""
    monkeypatch.setattr(DraftPolicy, "choose", lambda self, load: 2)
    mtp = Mtp(tiny, "qwen3.5", tmp_path / "mtp", **CHANGES["qwen3.5"])
    settings = replace(SETTINGS, max_num_seqs=2, max_num_batched_tokens=64)

    def run(engine):
        for name in range(2):
            engine.add(name, max_tokens=6 - name, stop_tokens=(), temperature=0)
        return engine.run()

    expected = run(Engine(mtp.folder, 20, settings))
    engine = Engine(mtp.folder, 20, replace(settings, speculate="mtp"), mtp.config, gpu)
    runner, drafter, replayed = engine.runner, engine.runner._drafter, []
    runner._graphs = [pretend_capture(runner, each, replayed) for each in runner.graph_shapes()]
    drafter._graphs = [pretend_capture_piece(runner._layout, decode_shapes(3)[-1], drafter._draft_one)]
    rollback = runner._rollback
    rollback._graphs = [pretend_capture_piece(runner._layout, decode_shapes(8)[-1], rollback._run_recurrence)]
    runner.dummy_drafts()  # as at the start on a GPU
    replayed.clear()
    propose = drafter.propose

    def check_and_replace(plan):
        propose(plan)
        for chunk in plan.chunks:
            index = runner._states[chunk.id].index
            text = random_prompt(20, chunk.id) + expected[chunk.id] + [0, 0]
            end = chunk.end + int(runner._states.leads[index])
            drafts = runner._states.drafts[index, :2]
            assert drafts.tolist() == [token for token, _ in reference_drafts(mtp, text[:end], 2)]
            drafts[:] = torch.tensor([text[end], text[end + 1] + chunk.id])

    drafter.propose = check_and_replace
    assert run(engine) == expected
    assert engine.scheduler.counters.draft_tokens_accepted >= 5
    assert [shape.num_tokens for shape in replayed[1:3]] == [8, 8]
