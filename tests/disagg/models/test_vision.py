"""Every family that takes images answers as transformers does, through the hand-off."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import DummyLoader, SafetensorsLoader
from disagg.checkpoint.reload import reload_in_place
from disagg.images import Image
from disagg.kernels import gpu, reference
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.models.drafts.mtp import MtpConfig
from disagg.runner.forward import capture_graphs
from disagg.runner.model_runner import ModelRunner
from disagg.runner.shared_splits import SharedSplitter
from disagg.runner.vision.encoder import ImageEncoder
from disagg.scheduler.cost_model import CostModel
from disagg.scheduler.plan import Encode, ImagePlan
from tests.answers import together
from tests.disagg.scheduler.test_scheduler import always_sharing
from tests.local_stack import SETTINGS, local_stack, overlapping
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


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_a_preempted_sequence_gets_its_image_again_on_decode(tiny_vision, family):
    folder, chats = tiny_vision(family), [("See", picture(40, 30, seed)) for seed in range(3)]
    small = dict(prefix_caching=False, max_model_len=320)
    with (
        patch("disagg.worker.worker.count_blocks", lambda *_: 20),
        local_stack(folder, router=dict(max_model_len=320), **small) as stack,
        overlapping(3),
    ):
        answers = together(lambda parts: chat(stack, [user(*parts)], max_tokens=120), chats)
        assert stack.total("preemptions", "decode") > 0 and stack.total("image_tokens_encoded", "decode") > 0
    assert [each["token_ids"] for each in answers] == [reference_answer(folder, parts, 120)[1] for parts in chats]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's kernels are interpreted only without a GPU")
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_decodes_read_a_shared_images_kv_with_cascade_attention(tiny_vision, monkeypatch, family):
    """Each chat has a second image of its own size, and so its own M-RoPE shift."""

    def groups_of_a_gpu(specs, settings, stage_starts):
        return CacheGroups(specs, replace(settings, device="cuda"), stage_starts)

    monkeypatch.setattr("disagg.worker.worker.CacheGroups", groups_of_a_gpu)
    monkeypatch.setattr("disagg.worker.loading.kernels_for", lambda device: gpu)
    monkeypatch.setattr(ModelRunner, "warm_up", lambda runner, on_progress: None)
    folder, chats = tiny_vision(family), [(picture(40, 30), "and", picture(side, 24, side)) for side in (16, 40)]
    with (
        always_sharing(),
        patch.object(SharedSplitter, "pack", autospec=True, side_effect=SharedSplitter.pack) as pack,
        local_stack(folder, {"colocated-0": {}}) as stack,
    ):
        chat(stack, [user(*chats[0][:2])], max_tokens=1)
        with overlapping(2):
            assert_like_transformers(stack, folder, chats)
    assert pack.called


@pytest.mark.slow
def test_mtp_drafts_leave_the_answer_to_an_image_unchanged(tiny_vision):
    folder, answers = tiny_vision("qwen3.5"), []
    for speculate in (None, "mtp"):
        config = speculate and parse_config(read_config(str(folder))).with_draft(MtpConfig(None))
        with (
            patch.object(CostModel, "predict", lambda self, load: 0.003),
            local_stack(folder, config=config, speculate=speculate, dummy_weights=True) as stack,
        ):
            answers.append(chat(stack, [user(*CHATS[0])], max_tokens=24, allowed_token_ids=[5, 6, 7])["logprobs"])
            assert bool(stack.total("draft_tokens")) == bool(speculate)
    assert answers[1] == pytest.approx(answers[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_a_gpus_path_on_the_cpu(tiny_vision, monkeypatch, family):
    """Triton's kernels in its interpreter, the warm-up for images, and decodes that replay a recorded graph."""
    if torch.cuda.is_available():
        pytest.skip("the GPU's own test covers it")
    from tests.cpu_graphs import use_recorded_graphs

    def warm_up(runner, on_progress):
        shapes = runner.graph_shapes()[:1]
        runner._graphs = capture_graphs(shapes, runner._layout, runner._start_forward, 3, False)
        runner._warm_up_images()

    use_recorded_graphs(monkeypatch)
    monkeypatch.setattr("disagg.worker.loading.kernels_for", lambda device: gpu)
    monkeypatch.setattr(ModelRunner, "warm_up", warm_up)
    with local_stack(tiny_vision(family), {"colocated-0": dict(max_num_batched_tokens=32)}) as stack:
        assert_like_transformers(stack, tiny_vision(family), [("See", picture(40, 30))])


@pytest.mark.parametrize("family", ["qwen3.5-moe", *(pytest.param(each, marks=pytest.mark.slow) for each in QUICK[2:])])
@torch.inference_mode()
def test_the_tower_runs_in_bfloat16_and_follows_weights_that_change_in_place(tiny_vision, family):
    folder, device = tiny_vision(family), torch.device("cpu")
    config = parse_config(read_config(str(folder)))
    image = Image(0, 49, b"", *[56 if family != "gemma4-moe" else 84] * 2, scale=(1 / 255,) * 3)
    pixels = picture(image.width, image.height).tobytes()
    plan = ImagePlan((Encode(b"", image, config.vision.shape.num_layers, (pixels,)),), (), {}, 0)

    def embeddings(dtype, first_loader):
        model = config.build(replace(SETTINGS, dtype=dtype), Communicator(), Communicator())
        model.load(first_loader, reference)
        encoder = ImageEncoder(model, config.vision, device)
        reload_in_place(model, SafetensorsLoader(folder, device))
        list(encoder.run(plan))
        return encoder.embeddings[b""].float()

    expected = embeddings("float32", SafetensorsLoader(folder, device))
    assert (embeddings("bfloat16", DummyLoader(device)) - expected).norm() < 0.1 * expected.norm()
