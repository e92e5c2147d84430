"""Compares a decode step on one GPU with its memory-bandwidth roofline: python -m benchmarks.decode_floor MODEL

MODEL is gpt-oss-20b, qwen3.5-9b or v4-flash, with dummy weights. The floor is the time to move the step's bytes at 2.9
TB/s: the weights (counting only activated experts), the KV that it reads, and reading and writing recurrent state.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch

from benchmarks.step_profile import GREEDY, SETTINGS, decodes, kernels, measure
from disagg.cache.groups import CacheGroups, StateSpec, caches_of
from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import gpu
from disagg.layers.context import Communicator
from disagg.layers.feed_forward import Experts
from disagg.models import parse_config
from disagg.runner.model_runner import ModelRunner
from launcher.simulate.calibrate import repeatable_step

BYTES_PER_SECOND = 2.9e12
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
    quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]),
)  # fmt: skip
# name -> (config.json, KV blocks, [(batch size, context length) of each step to time])
MODELS = {
    "gpt-oss-20b": (GPT_OSS_20B, 32768, [(1, 1024), (128, 1280)]),
    "qwen3.5-9b": (QWEN35_9B, 16384, [(1, 1024), (128, 1280)]),
    "v4-flash": (V4_FLASH_4_LAYERS, 131072, [(1, 4096), (1, 65536), (16, 4096), (16, 65536)]),
}


class DecodeRunner(ModelRunner):
    """A runner that captures CUDA graphs only for the batch sizes that are timed."""

    batch_sizes = ()

    def graph_shapes(self):
        shapes = super().graph_shapes()
        return [shape for shape in shapes if shape.num_tokens in self.batch_sizes and not shape.has_prompts]

    def dummy_run(self, *args, **options):
        pass


def recording_kernels(choices):
    """GPU kernels that save each graph's expert id tensors in `choices`. Graph replays update them in place."""

    def experts(x, gate_up, down, expert_ids, *rest):
        if torch.cuda.is_current_stream_capturing():
            choices.append(expert_ids)
        return gpu.experts(x, gate_up, down, expert_ids, *rest)

    return SimpleNamespace(**{name: getattr(gpu, name) for name in gpu.__all__} | {"experts": experts})


def weight_bytes(model, choices):
    """The weight bytes that a step reads. `choices` has the selected expert ids of each MoE layer."""
    unread = 0 if model.head is model.embedding else model.embedding.weight_bytes()
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    for module, expert_ids in zip(experts, choices, strict=True):
        unread += module.weight_bytes() * (1 - len(expert_ids.unique()) / module.config.num_experts)
    return model.weight_bytes() - unread


def cache_bytes(model, length):
    """The cache bytes that one sequence's decode step moves, with 16-bit KV."""
    indexer = getattr(model.config, "indexer", None)
    total = 0
    for layer_spec in model.cache_specs:
        specs = caches_of(layer_spec)
        for spec in specs:
            if isinstance(spec, StateSpec):
                total += 2 * spec.num_heads * spec.rows * spec.dim * 4
            elif not spec.is_exact:  # skip a compressor's tail, which is read only once per entry
                entries = min(length, spec.window or length) // spec.ratio
                # only top_k entries are read; the last cache is the indexer's
                if spec is not specs[-1] and spec.ratio > 1:
                    entries = min(entries, indexer.top_k)
                total += entries * spec.parts * spec.num_heads * spec.dim * 2
    return total


def start(config, num_blocks, batch_sizes, choices, settings=SETTINGS):
    device = torch.device("cuda")
    settings = replace(settings, max_model_len=min(settings.max_model_len, config["max_position_embeddings"]))
    settings = replace(settings, max_num_batched_tokens=settings.max_num_seqs)
    model = parse_config(config).build(settings, Communicator(), Communicator())
    model.load(DummyLoader(device), recording_kernels(choices))
    runner = DecodeRunner(model, CacheGroups(model.cache_specs, settings), num_blocks, settings, device)
    for cache in runner.caches:
        cache.values.normal_()  # all-zero KV draws less power, which would make the timings too good
    runner.batch_sizes = batch_sizes
    runner.warm_up()
    return model, runner


def report(name, model, runner, steps, choices):
    for count, length in steps:
        with repeatable_step(runner, decodes([length] * count), GREEDY) as step:
            *_, ms = measure(runner, step)
            # Read now: the empty step that removes the sequences overwrites `choices` with its padding's.
            size = weight_bytes(model, [each for each in choices if len(each) == count])
        size += count * cache_bytes(model, length)
        floor = 1e3 * size / BYTES_PER_SECOND
        print(f"{name}, {count} of {length}: {ms} ms, {ms / floor:.2f} times the {floor:.2f} ms of {size / 1e9:.2f} GB")


def report_kernels(name, runner, steps):
    for count, length in steps:
        with repeatable_step(runner, decodes([length] * count), GREEDY) as step:
            print(f"{name}, {count} of {length}, slowest kernels in ms:", kernels(runner, step))


@torch.inference_mode()
def main(name):
    config, num_blocks, steps = MODELS[name]
    choices = []
    model, runner = start(config, num_blocks, {count for count, _ in steps}, choices)
    report(name, model, runner, steps, choices)
    report_kernels(name, runner, steps)  # last, as the profiler slows later launches


if __name__ == "__main__":
    main(sys.argv[1])
