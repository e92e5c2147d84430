"""Adapters through the Triton kernels, in the padded shapes of CUDA graphs, where there is no GPU."""

from array import array

import pytest
import torch

from disagg.cache.groups import CacheGroups
from disagg.cache.manager import CacheManager
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.kernels import gpu
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams, TokenOutput
from disagg.runner.adapters import Adapters
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from tests.disagg.runner.test_adapters import three_adapters
from tests.disagg.runner.test_graph_shapes import CHANGES, pretend_capture
from tests.local_stack import SETTINGS, random_prompt, replace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_adapters.py replays real graphs"),
    pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match"),
]


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_adapters_take_turns_in_two_slots_of_padded_graphs(tiny, tmp_path, family):
    folder, device = tiny(family, **CHANGES[family]), torch.device("cpu")
    references, adapters = three_adapters(folder, tmp_path)
    settings = replace(SETTINGS, max_num_seqs=4, max_num_batched_tokens=64, max_loras=2, max_lora_rank=16)
    with torch.inference_mode():
        model = parse_config(read_config(str(folder))).build(settings, Communicator(), Communicator())
        model.load(SafetensorsLoader(folder, device), gpu)
        slots, groups = Adapters(model, 2, device), CacheGroups(model.cache_specs, settings)
        for adapter in adapters.values():
            slots.add(adapter)
        runner, replayed = ModelRunner(model, groups, 20, settings, device, adapters=slots), []
        runner._graphs = [pretend_capture(runner, each, replayed) for each in runner.graph_shapes()]
        scheduler = Scheduler(settings, CacheManager(groups, 20, True), ConstraintManager(folder, runner.vocab_size))

        cases = [(name, random_prompt(5 + 3 * index)) for index, name in enumerate(("tiny", *adapters))]
        arrivals, num_steps = list(enumerate(cases)), 0
        while arrivals or scheduler.sequences:
            if arrivals:
                index, (name, tokens) = arrivals.pop(0)
                prompt = Prompt(array("i", tokens).tobytes(), adapter=adapters[name].digest if index else "")
                scheduler.add_request(AddRequest(index, "", prompt, len(tokens), SamplingParams(3, logprobs=0)))
            plan = scheduler.schedule()
            scheduler.update(plan, runner.run(plan).result())
            num_steps += 1

        assert [each.has_adapters for each in replayed] == [False] + [True] * (num_steps - 1)
        outputs = [each for each in scheduler.outbox.messages[""] if isinstance(each, TokenOutput)]
        for index, (name, tokens) in enumerate(cases):
            answer, logprobs = zip(*((o.token, o.logprobs.chosen) for o in outputs if o.id == index), strict=True)
            expected = references[name](torch.tensor([[*tokens, *answer[:-1]]])).logits[0, -3:].log_softmax(1)
            assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-3), name
