"""Published checkpoints against transformers, in float32. The largest needs 13 GiB of memory."""

import gc

import pytest
import torch

from disagg.checkpoint.hub import download
from tests.answers import logprob_errors
from tests.local_stack import local_stack
from tests.prose import prose
from tests.quantized_models import CompressedTensors, quantize_checkpoint
from tests.tiny_models import reference_logprobs, reference_model

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("name", "instances"),
    [("allenai/OLMo-2-0425-1B-Instruct", None), ("HuggingFaceTB/SmolLM3-3B", {"colocated-0": {}})],
)
def test_a_published_model_matches_transformers(name, instances):
    folder = download(name, weights=True)
    prompt = prose(folder, 150)
    with local_stack(folder, instances, kv_cache_bytes=128 << 20) as stack:
        choice = stack.complete(prompt, logprobs=0, max_tokens=8)
    del stack
    gc.unfreeze()  # or the two models would be in memory together
    gc.collect()
    expected = reference_logprobs(folder, prompt, choice["token_ids"]).max(1)
    reference_model.cache_clear()
    assert choice["token_ids"] == expected.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weights", ["fp8", "int4"])
def test_a_quantized_model_is_as_close_to_float32_as_its_format_allows(tmp_path, device, weights):
    """With -s, it prints the mean logprob errors."""
    original = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    weight_format = CompressedTensors("float-quantized", num_bits=8, type="float", strategy="channel")
    if weights == "int4":
        weight_format = CompressedTensors("pack-quantized", num_bits=4, type="int", strategy="group", group_size=32)
    folder, twin = quantize_checkpoint(original, tmp_path, weight_format)
    dtype = "bfloat16" if device == "cuda" else "float32"
    tokens = prose(original, 300)
    with local_stack(folder, device=device, dtype=dtype, kv_cache_dtype=dtype, kv_cache_bytes=64 << 20) as stack:
        ours = torch.tensor(
            stack.complete(tokens, echo=True, logprobs=0, max_tokens=1)["logprobs"]["token_logprobs"][1:-1]
        )
        decode_errors, _ = logprob_errors(stack, twin, [tokens[:50]])
    exact, dequantized = (
        reference_logprobs(each, tokens[:1], tokens[1:])[range(len(ours)), tokens[1:]] for each in (original, twin)
    )
    our_error, format_error = (ours - exact).abs().mean(), (dequantized - exact).abs().mean()
    print(f"{weights} on {device}: ours {our_error:.3f}, the format's own {format_error:.3f}")
    # On a GPU, fp8's activations are rounded as its weights are, which may add as much error again.
    activation_error = format_error if (weights, device) == ("fp8", "cuda") else 0.0
    assert our_error < format_error + activation_error + 0.03 and decode_errors.mean() < activation_error + 0.05
