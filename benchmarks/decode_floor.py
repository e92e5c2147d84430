"""Compares one rank's decode step with its memory-bandwidth roofline: python -m benchmarks.decode_floor [SHARD...]

It needs one GPU, as it leaves the collectives out, and uses dummy weights. The floor is the time to move the step's
bytes at 2.9 TB/s: the weights (counting only activated experts), the KV that it reads, and reading and writing
recurrent state. With DP, every rank has a batch of the given size. With no SHARD, it runs the first eight.
"""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import cycle
from multiprocessing import get_context
from typing import NamedTuple

import msgspec
import torch

from benchmarks.step_profile import GREEDY, SETTINGS, decodes, kernels, measure
from disagg.cache.groups import CacheGroups, StateSpec, caches_of
from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import kernels_for
from disagg.layers.context import Communicator, InFlight
from disagg.layers.feed_forward import Experts
from disagg.models import parse_config
from disagg.runner.model_runner import ModelRunner
from kv_transfer.layout import heads_of_rank
from launcher.simulate.calibrate import repeatable_step

BYTES_PER_SECOND = 2.9e12
DISTINCT_LAYERS = 4  # of each kind; together they are several times the size of the GPU's L2 cache
FP8_BLOCKS = dict(quant_method="fp8", weight_block_size=[128, 128])
YARN = dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096)
GPT_OSS_20B = dict(
    architectures=["GptOssForCausalLM"], hidden_size=2880, intermediate_size=2880, num_hidden_layers=24,
    num_attention_heads=64, num_key_value_heads=8, num_local_experts=32, num_experts_per_tok=4, vocab_size=201088,
    max_position_embeddings=131072, rope_scaling=YARN, quantization_config=dict(quant_method="mxfp4"),
)  # fmt: skip
QWEN35_9B = dict(
    architectures=["Qwen3_5ForCausalLM"], hidden_size=4096, intermediate_size=12288, num_hidden_layers=32,
    num_attention_heads=16, num_key_value_heads=4, linear_num_key_heads=16, linear_num_value_heads=32,
    linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4, vocab_size=248320,
    max_position_embeddings=262144,
)  # fmt: skip
V4_FLASH_4_LAYERS = dict(
    architectures=["DeepseekV4ForCausalLM"], hidden_size=4096, num_hidden_layers=4, num_attention_heads=64,
    num_key_value_heads=1, head_dim=512, q_lora_rank=1024, o_groups=8, o_lora_rank=1024, sliding_window=128,
    compress_ratios=[0, 4, 128, 4], index_n_heads=64, index_head_dim=128, index_topk=512, hc_mult=4,
    hc_sinkhorn_iters=20, moe_intermediate_size=2048, n_routed_experts=256, num_experts_per_tok=6, num_hash_layers=1,
    routed_scaling_factor=1.5, swiglu_limit=10.0, vocab_size=129280, max_position_embeddings=1048576,
    rope_scaling=dict(YARN, factor=16, original_max_position_embeddings=65536),
    quantization_config=FP8_BLOCKS,
)  # fmt: skip
V4_FLASH = V4_FLASH_4_LAYERS | dict(num_hidden_layers=43, compress_ratios=[0, 0, *[4, 128] * 20, 4], num_hash_layers=3)
LLAMA_70B = dict(
    architectures=["LlamaForCausalLM"], hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
    num_attention_heads=64, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072,
)  # fmt: skip
QWEN3_32B_FP8 = dict(
    architectures=["Qwen3ForCausalLM"], hidden_size=5120, intermediate_size=25600, num_hidden_layers=64, head_dim=128,
    num_attention_heads=64, num_key_value_heads=8, vocab_size=151936, max_position_embeddings=40960,
    quantization_config=FP8_BLOCKS,
)  # fmt: skip
QWEN3_235B_FP8 = QWEN3_32B_FP8 | dict(
    architectures=["Qwen3MoeForCausalLM"], hidden_size=4096, intermediate_size=12288, num_hidden_layers=94,
    num_key_value_heads=4, moe_intermediate_size=1536, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
)  # fmt: skip


class Shard(NamedTuple):
    config: dict
    tp: int = 1
    ep: int = 1
    steps: tuple = ((1, 4096), (64, 4096))  # the batch size and context length of each step to time
    num_blocks: int = 16448  # enough for 64 sequences of 4,097 tokens in full attention


PARALLEL_SHARDS = {
    "llama-70b-tp4": Shard(LLAMA_70B, tp=4),
    "llama-70b-tp8": Shard(LLAMA_70B, tp=8),
    "qwen3-32b-fp8-tp2": Shard(QWEN3_32B_FP8, tp=2),
    "qwen3-235b-fp8-tp4": Shard(QWEN3_235B_FP8, tp=4),
    "qwen3-235b-fp8-ep8": Shard(QWEN3_235B_FP8, ep=8),
    "v4-flash-tp4": Shard(V4_FLASH, tp=4, num_blocks=32768),
    "v4-flash-ep4": Shard(V4_FLASH, ep=4, num_blocks=32768),
    "gpt-oss-20b-tp1": Shard(GPT_OSS_20B, num_blocks=32768),
}
SHARDS = PARALLEL_SHARDS | {
    "gpt-oss-20b": Shard(GPT_OSS_20B, steps=((1, 1024), (128, 1280)), num_blocks=32768),
    "qwen3.5-9b": Shard(QWEN35_9B, steps=((1, 1024), (128, 1280))),
    "v4-flash": Shard(V4_FLASH_4_LAYERS, steps=((1, 4096), (1, 65536), (16, 4096), (16, 65536)), num_blocks=131072),
}


class AbsentRanks(Communicator):
    """The first rank of a group whose collectives take no time."""

    def all_gather(self, x):
        return x.expand(self.size, *x.shape)

    def start_all_gather(self, x):
        """The ranks' tokens must differ, or they would all choose the same experts."""
        return InFlight(lambda: True, lambda: _random((self.size, *x.shape), x.dtype, x.device))


@cache
def _random(shape, dtype, device):
    """Activations, or token ids. Each is drawn in the eager pass that precedes a graph's capture."""
    values = torch.randn(shape, device=device) if dtype.is_floating_point else torch.randint(256, shape, device=device)
    return values.to(dtype)


class DecodeRunner(ModelRunner):
    """Captures just one CUDA graph for each timed batch size, so that the recorded choices are that graph's."""

    batch_sizes = ()

    def prepare(self, plan):
        if self.in_lockstep:
            plan = msgspec.structs.replace(plan, dp_max_tokens=max(plan.num_tokens, 1), dp_all_decode=True)
        return super().prepare(plan)

    def graph_shapes(self):
        shapes = [shape for shape in super().graph_shapes() if not shape.shares_prefixes]
        return [shape for shape in shapes if shape.num_tokens in self.batch_sizes and not shape.has_prompts]

    def dummy_run(self, *args, **options):
        pass


class RecordingKernels:
    """Saves the experts' id tensors in `choices`, by their number of tokens. Graph replays update them in place."""

    def __init__(self, device):
        self._kernels = kernels_for(device)
        self.choices = defaultdict(list)

    def __getattr__(self, name):
        return getattr(self._kernels, name)

    def experts(self, x, gate_up, down, expert_ids, *rest, **options):
        self.choices[len(expert_ids)].append(expert_ids)
        return self._kernels.experts(x, gate_up, down, expert_ids, *rest, **options)


def repeat_layers(model):
    """Makes later layers reuse earlier ones' weights, so the model loads in seconds. Each keeps its own KV."""
    config, by_kind = model.config, defaultdict(list)
    for index in range(len(model.layers)):
        by_kind[config.layer_types[index], index in getattr(config, "hash_layers", ())].append(index)
    for indices in by_kind.values():
        for index, original in zip(indices, cycle(indices[:DISTINCT_LAYERS])):
            model.layers[index] = model.layers[original]


def weight_bytes(model, choices):
    """The weight bytes that a step reads. `choices` ends with the expert ids that each of its MoE layers selected."""
    total = model.head.weight_bytes() + sum(layer.weight_bytes() for layer in model.layers)
    experts = [module for layer in model.layers for module in layer.modules() if isinstance(module, Experts)]
    for module, expert_ids in zip(experts, choices[len(choices) - len(experts) :], strict=True):
        num_local = len(model.context.ep.shard(module.config.num_experts))
        total -= module.weight_bytes() * (1 - int((expert_ids.unique() < num_local).sum()) / num_local)
    return total


def cache_bytes(model, length):
    """The cache bytes that one sequence's decode step moves on this rank, with 16-bit KV."""
    indexer = getattr(model.config, "indexer", None)
    total = 0
    for layer_spec in model.cache_specs:
        specs = caches_of(layer_spec)
        for spec in specs:
            num_heads = len(heads_of_rank(spec.num_heads, 0, model.context.tp.size))
            if isinstance(spec, StateSpec):
                total += 2 * num_heads * spec.rows * spec.dim * 4
            elif not spec.is_exact:  # skip a compressor's tail, which is read only once per entry
                entries = min(length, spec.window or length) // spec.ratio
                # only top_k entries are read; the last cache is the indexer's
                if spec is not specs[-1] and spec.ratio > 1:
                    entries = min(entries, indexer.top_k)
                total += entries * spec.parts * num_heads * spec.dim * 2
    return total


def start(shard, recorder, device):
    settings = replace(SETTINGS, device=device.type, tp=shard.tp, dp=shard.ep, expert_parallel=shard.ep > 1)
    settings = replace(settings, max_model_len=min(settings.max_model_len, shard.config["max_position_embeddings"]))
    settings = replace(settings, max_num_batched_tokens=settings.max_num_seqs)
    model = parse_config(shard.config).build(settings, AbsentRanks(0, shard.tp), AbsentRanks(0, shard.ep))
    repeat_layers(model)
    model.load(DummyLoader(device), recorder)
    runner = DecodeRunner(model, CacheGroups(model.cache_specs, settings), shard.num_blocks, settings, device)
    for each in runner.caches:
        each.values.normal_()  # all-zero KV draws less power, which would make the timings too good
    runner.batch_sizes = {count for count, _ in shard.steps}
    runner.warm_up()
    return model, runner


@torch.inference_mode()
def report(name, shard, device):
    recorder = RecordingKernels(device)
    model, runner = start(shard, recorder, device)
    for count, length in shard.steps:
        with repeatable_step(runner, decodes([length] * count), GREEDY) as step:
            *_, ms = measure(runner, step)
            # Read now: the empty step that removes the sequences overwrites the choices with its padding's.
            weights = weight_bytes(model, recorder.choices[count * shard.ep])
        kv = count * cache_bytes(model, length)
        floor = 1e3 * (weights + kv) / BYTES_PER_SECOND
        sizes = f"{weights / 1e9:.2f} GB of weights and {kv / 1e9:.2f} GB of KV"
        print(f"{name}, {count} of {length}: {ms} ms, {ms / floor:.2f} times the {floor:.2f} ms of {sizes}", flush=True)
    for count, length in shard.steps:  # last, as the profiler slows later launches
        with repeatable_step(runner, decodes([length] * count), GREEDY) as step:
            print(f"    {count} of {length}, slowest kernels in ms:", kernels(runner, step), flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.decode_floor", description=__doc__)
    parser.add_argument("shards", nargs="*", metavar="SHARD", default=list(PARALLEL_SHARDS), help=", ".join(SHARDS))
    names = parser.parse_args().shards
    if unknown := [name for name in names if name not in SHARDS]:
        parser.error(f"there is no shard {unknown[0]}; choose from {', '.join(SHARDS)}")
    if not torch.cuda.device_count():
        parser.error("this needs a GPU")
    # Each shard gets a new process, with all of the GPU's memory and no profiler. The server imports torch only once.
    processes = get_context("forkserver")
    processes.set_forkserver_preload(["torch"])
    failed = []
    for name in names:
        process = processes.Process(target=report, args=(name, SHARDS[name], torch.device("cuda")))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
