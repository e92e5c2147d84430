"""Every family that takes images answers as transformers does, through the hand-off."""

from unittest.mock import patch

import pytest
import torch

from disagg.scheduler.cost_model import CostModel
from tests.answers import together
from tests.local_stack import local_stack
from tests.tiny_vision import VISION_FAMILIES, chat, picture, reference_answer, user

CHATS = [
    ("Compare ", picture(90, 50), " with ", picture(30, 70, 1), picture(64, 64, 2), "."),
    (picture(200, 333, 3),),
]
QUICK = ("smolvlm", "qwen3.5-moe", "gemma3", "gemma4-moe")
ALL_FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VISION_FAMILIES]


def assert_like_transformers(stack, folder, chats=CHATS, tolerance=1e-3, **options):
    for parts, answer in zip(chats, together(lambda parts: chat(stack, [user(*parts)], **options), chats), strict=True):
        prompt, token_ids, logprobs = reference_answer(folder, parts)
        assert answer["prompt"] == prompt and answer["usage"]["prompt_tokens"] == len(prompt)
        assert answer["token_ids"] == token_ids
        assert answer["logprobs"] == pytest.approx(logprobs, abs=tolerance)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_family_matches_transformers_through_the_handoff(tiny_vision, family):
    """Chunks are shorter than an image, and the two sides' blocks differ."""
    folder = tiny_vision(family)
    with local_stack(folder, {"prefill-0": dict(max_num_batched_tokens=40), "decode-0": dict(block_size=12)}) as stack:
        assert_like_transformers(stack, folder)
        assert stack.total("image_tokens_encoded", "prefill") > 0 == stack.total("image_tokens_encoded", "decode")
        stack.wait_until_idle()


@pytest.mark.gpu
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_matches_transformers_on_a_gpu(tiny_vision, family):
    """Decodes replay graphs. cuDNN would otherwise run the patch embedding in TF32."""
    folder = tiny_vision(family)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        local_stack(folder, device="cuda", max_num_seqs=2, max_num_batched_tokens=64) as stack,
    ):
        assert_like_transformers(stack, folder, tolerance=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", QUICK)
@pytest.mark.parametrize(
    "options",
    [
        dict(tp=2),
        dict(pp=2),
        dict(speculate="ngram", target_gap_ms=1),
        dict(prefix_caching=False, max_num_batched_tokens=7),
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_family_matches_transformers_in_other_layouts(tiny_vision, family, options):
    folder = tiny_vision(family)
    with (
        patch.object(CostModel, "predict", lambda self, load: 0.003 + 1e-5 * load.tokens),
        local_stack(folder, {"prefill-0": options, "decode-0": options | dict(pp=1)}) as stack,
    ):
        assert_like_transformers(stack, folder)
