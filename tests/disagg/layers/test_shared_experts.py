"""Shared experts run on a side stream, beside the routed ones."""

from types import SimpleNamespace

import pytest
import torch

from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import kernels_for
from disagg.layers import feed_forward
from disagg.layers.context import Communicator
from disagg.models import parse_config
from tests.local_stack import SETTINGS, replace

CONFIG = dict(
    architectures=["Qwen2MoeForCausalLM"], hidden_size=1024, intermediate_size=512, num_hidden_layers=1,
    num_attention_heads=8, vocab_size=64, max_position_embeddings=2048, num_experts=4, num_experts_per_tok=2,
    moe_intermediate_size=512, shared_expert_intermediate_size=1024,
)  # fmt: skip
W4A16 = dict(quantization_config=dict(quant_method="gptq", modules_to_not_convert=["shared_expert_gate"]))
BATCH = SimpleNamespace(dp_max_tokens=0, output_slots=None)
DELAY_CYCLES = 20_000_000  # 10 ms, which is longer than all launches take


def build(device, changes=None, **kernel_changes):
    device = torch.device(device)
    settings = replace(SETTINGS, dtype="bfloat16")
    moe = parse_config(CONFIG | (changes or {})).build(settings, Communicator(), Communicator()).layers[0].mlp
    moe.load(DummyLoader(device), SimpleNamespace(**vars(kernels_for(device)) | kernel_changes))
    return moe


@pytest.mark.parametrize(("value", "expected"), [("1", []), ("0", [3])])
def test_vllms_variable_turns_the_side_stream_off(monkeypatch, value, expected):
    started = []

    def start_on_side_stream(compute, x):
        started.append(len(x))
        return lambda: compute(x)

    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", value)
    build("cpu", start_on_side_stream=start_on_side_stream)(torch.ones(3, 1024, dtype=torch.bfloat16), BATCH)
    assert started == expected


@pytest.mark.gpu
@pytest.mark.parametrize("delayed", ["shared", "routed", "input"])
def test_a_late_stream_changes_nothing(monkeypatch, delayed):
    """Several layers in a row, so that memory is reused while the late stream is behind. Then the same in a graph."""
    gpu = kernels_for(torch.device("cuda"))

    def delay(name):
        if name == delayed:
            torch.cuda._sleep(DELAY_CYCLES)

    def late(name, kernel):
        return lambda *arguments: delay(name) or kernel(*arguments)

    def layers(moe, x):
        for _ in range(4):
            delay("input")
            x = moe(gpu.rms_norm(x, torch.ones_like(x[0]), 1e-6), BATCH)
        return x

    x = torch.randn(8, 1024, device="cuda", dtype=torch.bfloat16)
    aside = build("cuda", W4A16, gated_linear=late("shared", gpu.gated_linear), experts=late("routed", gpu.experts))
    serial = build("cuda", W4A16, start_on_side_stream=lambda compute, x: lambda: compute(x))
    layers(aside, -x)  # compiles, and leaves other numbers in the memory that is reused
    assert torch.equal(layers(aside, x), layers(serial, x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layers(aside, x)
    x.normal_()
    graph.replay()
    assert torch.equal(replayed, layers(serial, x)) and replayed.isfinite().all()

    monkeypatch.setenv(feed_forward.SERIAL_VARIABLE, "1")
    torch.testing.assert_close(build("cuda", W4A16)(x, BATCH), aside(x, BATCH), rtol=0.02, atol=0.01)
