"""Four layers of DeepSeek-V4-Flash's real shape, in its published formats, with dummy weights."""

import gc
import json

import pytest
import torch

from benchmarks.decode_floor import V4_FLASH_4_LAYERS
from disagg.kernels import reference
from disagg.kernels.gpu import fp8
from disagg.worker import loading
from tests.local_stack import local_stack, random_prompt
from tests.tiny_models import byte_tokenizer

SETTINGS = dict(
    device="cuda", dtype="bfloat16", kv_cache_dtype="bfloat16", dummy_weights=True, enforce_eager=True, block_size=256,
    max_model_len=4096, max_num_seqs=2, max_num_batched_tokens=1024, kv_cache_bytes=1 << 30,
)  # fmt: skip


def complete(folder, instances, prompts, **options):
    gc.unfreeze()  # or the last model would stay on the GPU
    gc.collect()
    with local_stack(folder, instances, dict(max_model_len=4096), **SETTINGS) as stack:
        choices = [stack.complete(prompt, logprobs=0, **options) for prompt in prompts]
        assert stack.total("prompt_tokens_computed", "decode") == 0
    return choices


@pytest.mark.gpu
def test_the_triton_kernels_through_the_handoff_agree_with_the_torch_ones(tmp_path, monkeypatch):
    """The indexer drops entries, and the answer finishes a group of 128 that prefill began."""
    # As in the real model, three layers route by hash. Random routers are full of ties, which any rounding flips.
    (tmp_path / "config.json").write_text(json.dumps(V4_FLASH_4_LAYERS | dict(num_hash_layers=3)))
    byte_tokenizer().save_pretrained(tmp_path)
    prompt = random_prompt(2290)
    answers = complete(tmp_path, None, [prompt], max_tokens=100)
    monkeypatch.setattr(fp8, "HAS_FP8", False)  # activations then stay in 16 bits, as the torch kernels' do
    answers += complete(tmp_path, None, [prompt], max_tokens=100)
    monkeypatch.setattr(loading, "kernels_for", lambda _: reference)
    texts = [prompt + answer["token_ids"] for answer in answers]
    echoes = complete(tmp_path, {"colocated-0": {}}, texts, max_tokens=1, echo=True)

    got = torch.tensor([answer["logprobs"]["token_logprobs"] for answer in answers])
    expected = torch.tensor([echo["logprobs"]["token_logprobs"][len(prompt) : -1] for echo in echoes])
    in_fp8, in_16_bits = (got - expected).abs().mean(1).tolist()
    print(f"mean logprob error: {in_16_bits:.3f} with activations in 16 bits, {in_fp8:.3f} in fp8")
    # The torch kernels in bfloat16 are 0.04 from themselves in float32. Unrelated logits would be off by over 5.
    assert in_16_bits < 0.08 and in_fp8 < 0.25
