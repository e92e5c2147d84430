"""Measures speculative decoding.

python -m benchmarks.speculation URL: one client's tokens/s and draft acceptance, on a task that copies from its prompt
and on one that does not. Run it against a real chat model, with and without --speculate.

python -m benchmarks.speculation 8b|v4-flash: on one GPU and with random weights, a step with 3 drafts, drafting
included, over a plain step. It also gives the cost if every draft is wrong, when the engine only probes now and then.
Add `tiny` to check the script on the CPU.
"""

import gc
import json
import sys
import time
import zlib
from dataclasses import replace

import numpy as np
import requests
import torch

from benchmarks.decode_floor import V4_FLASH_4_LAYERS, DecodeRunner
from benchmarks.step_profile import GREEDY, SETTINGS
from disagg.cache.groups import CacheGroups
from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import kernels_for
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.models.drafts.eagle3 import Eagle3Config
from disagg.models.drafts.mtp import MtpConfig
from disagg.scheduler.plan import Chunk, StepPlan
from disagg.scheduler.speculation import PROBE_STEPS
from launcher.simulate.calibrate import repeatable_step, seconds_per_call

NUM_DRAFTS = 3
BATCHES = [(1, 2000), (32, 2000), (4, 80_000)]  # sequences, and the tokens of each
LLAMA_8B = dict(
    architectures=["LlamaForCausalLM"], hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072,
)  # fmt: skip
V4_FLASH_LAYERS = 43
TINY = dict(hidden_size=128, intermediate_size=128, moe_intermediate_size=128, vocab_size=1000, n_routed_experts=8)
TINY |= dict(num_attention_heads=8, q_lora_rank=128, o_lora_rank=128, quantization_config=None)
SOURCE = '''def mean(values):
    """The arithmetic mean of a list of numbers."""
    if not values:
        raise ValueError("the list is empty")
    return sum(values) / len(values)


def median(values):
    """The middle of a list of numbers, or the mean of its two middles."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return mean(ordered[middle - 1 : middle + 1])


def spread(values):
    """How far the largest of a list of numbers is from the smallest."""
    return max(values) - min(values)
'''
TASKS = {
    "edit": f"```python\n{SOURCE}```\nRename the function `spread` to `span`, and write out the whole file again.",
    "story": "Tell me a story about a lighthouse.",
}


def drafts(url):
    instances = requests.get(f"{url}/status", timeout=30).json()["instances"]
    return [sum(each[name] for each in instances) for name in ("draft_tokens", "draft_tokens_accepted")]


def measure_server(url):
    for task, prompt in TASKS.items():
        before, times, text = drafts(url), [], ""
        body = dict(messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=200)
        body |= dict(stream=True, stream_options={"include_usage": True})
        for line in requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=600).iter_lines(None):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                times.append(time.perf_counter())
        num_tokens = event["usage"]["completion_tokens"]
        drafted, accepted = (after - earlier for after, earlier in zip(drafts(url), before, strict=True))
        print(
            f"{task}: {num_tokens} tokens at {(num_tokens - 1) / (times[-1] - times[0]):.1f} a second; "
            f"{accepted} of {drafted} drafts accepted; the text's CRC is {zlib.crc32(text.encode()):08x}"
        )


def step_seconds(config, speculate, batches, settings):
    """[batches, kinds of step]: with a drafter, steps with 0, 1 and NUM_DRAFTS drafts; otherwise, a plain step."""
    gc.collect()  # the GPU has no room for the last call's model too
    torch.cuda.empty_cache()
    spec, device = parse_config(config), torch.device(settings.device)
    if speculate == "mtp":
        spec = spec.with_draft(MtpConfig(None))
    elif speculate:
        layer = config | dict(num_hidden_layers=1, draft_vocab_size=config["vocab_size"] // 4)
        spec = spec.with_draft(Eagle3Config.parse(None, layer, spec))
    settings = replace(settings, speculate=speculate)
    model = spec.build(settings, Communicator(), Communicator())
    for part in filter(None, (model, model.draft)):
        part.load(DummyLoader(device), kernels_for(device))
    num_blocks = max(size * (length // settings.block_size + 2) for size, length in batches)
    runner = DecodeRunner(model, CacheGroups(model.cache_specs, settings), num_blocks, settings, device)
    counts = (0, 1, NUM_DRAFTS) if speculate else (0,)
    runner.batch_sizes = {size * (1 + count) for size, _ in batches for count in counts}
    for cache in runner.caches:
        cache.values.normal_()
    runner.warm_up()

    def time_batch(size, length):
        # The blocks reach further, for a step's drafts and for those that the step before it may have accepted.
        with repeatable_step(runner, [(length + 2 * NUM_DRAFTS, 1)] * size, GREEDY):
            for count in counts:
                chunks = tuple(Chunk(index, length, 1, True, max_lead=count) for index in range(size))
                plan = StepPlan(chunks, num_drafts=count)
                yield seconds_per_call(lambda plan=plan: runner.run(plan), device)

    return np.array([list(time_batch(*batch)) for batch in batches])


@torch.inference_mode()
def measure_steps(name, is_tiny):
    settings, batches, sizes = replace(SETTINGS, max_num_seqs=32), BATCHES, {}
    if is_tiny:
        settings = replace(settings, device="cpu", dtype="float32", kv_cache_dtype="float32", max_model_len=300)
        batches, sizes = [(2, 200)], TINY

    def both(config, speculate):
        return np.hstack([step_seconds(config | sizes, each, batches, settings) for each in (None, speculate)])

    if name == "8b":
        seconds = both(LLAMA_8B, "eagle3")
    else:  # one GPU cannot hold it, so the time of 4 more layers is scaled to its full depth
        ratios = V4_FLASH_4_LAYERS["compress_ratios"] + [128, 4] * 2
        four = both(V4_FLASH_4_LAYERS, "mtp")
        eight = both(V4_FLASH_4_LAYERS | dict(num_hidden_layers=8, compress_ratios=ratios), "mtp")
        seconds = four + (eight - four) * (V4_FLASH_LAYERS - 4) / 4
    for (size, length), (plain, no_drafts, probe, drafting) in zip(batches, seconds, strict=True):
        all_wrong = (PROBE_STEPS * no_drafts + probe) / (PROBE_STEPS + 1)
        print(
            f"{size} of {length}: a plain step takes {plain * 1e3:.2f} ms; with {NUM_DRAFTS} drafts, "
            f"{drafting / plain:.2f} times that; if every draft is wrong, {all_wrong / plain:.3f}"
        )


if __name__ == "__main__":
    if sys.argv[1] in ("8b", "v4-flash"):
        measure_steps(sys.argv[1], is_tiny="tiny" in sys.argv[2:])
    else:
        measure_server(sys.argv[1])
