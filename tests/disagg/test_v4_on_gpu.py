"""Four layers of DeepSeek-V4-Flash's real shape, in its published formats, with dummy weights."""

import json

import pytest
import torch

from benchmarks.decode_floor import V4_FLASH_4_LAYERS
from disagg.kernels import reference
from disagg.worker import worker
from tests.local_stack import local_stack, random_prompt
from tests.tiny_models import _byte_tokenizer

SETTINGS = dict(
    device="cuda", dtype="bfloat16", kv_cache_dtype="bfloat16", dummy_weights=True, enforce_eager=True, block_size=256,
    max_model_len=4096, max_num_seqs=2, max_num_batched_tokens=1024, kv_cache_bytes=1 << 30,
)  # fmt: skip


@pytest.mark.gpu
def test_the_triton_kernels_through_the_handoff_agree_with_the_torch_ones(tmp_path, monkeypatch):
    """The indexer drops entries, and the answer finishes a group of 128 that prefill began."""
    (tmp_path / "config.json").write_text(json.dumps(V4_FLASH_4_LAYERS))
    _byte_tokenizer().save_pretrained(tmp_path)
    prompt, router = random_prompt(2290), dict(max_model_len=4096)
    with local_stack(tmp_path, router=router, **SETTINGS) as stack:
        answer = stack.complete(prompt, max_tokens=32, logprobs=0)
        assert stack.total("prompt_tokens_computed", "decode") == 0
    monkeypatch.setattr(worker, "kernels_for", lambda _: reference)
    with local_stack(tmp_path, {"colocated-0": {}}, router, **SETTINGS) as stack:
        echo = stack.complete(prompt + answer["token_ids"], max_tokens=1, logprobs=0, echo=True)
    got = torch.tensor(answer["logprobs"]["token_logprobs"])
    errors = (got - torch.tensor(echo["logprobs"]["token_logprobs"][len(prompt) : -1])).abs()
    print(f"logprob error: mean {errors.mean():.3f}, most {errors.max():.3f}")
    # The torch kernels do not round activations to fp8, and that noise changes some tokens' experts. Unrelated logits
    # would be off by over 5.
    assert errors.mean() < 0.25
