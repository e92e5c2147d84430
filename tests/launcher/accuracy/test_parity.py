import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from disagg.checkpoint.hub import download
from disagg.router import dispatch
from launcher.accuracy.parity import NEW_TOKENS, TOLERANCES, GreedyToken, compare_logprobs, copy_prompts, tolerance_for
from tests import kv_faults
from tests.deployments import disagg as disagg_process
from tests.fake_server import disagg  # noqa: F401
from tests.local_stack import local_stack
from tests.tiny_models import make_checkpoint

# ruff: noqa: F811
FAULTS = ["zero_all", "zero_one_block", "stale_block", "swap_heads", "swap_blocks", "swap_values_of_blocks"]


@pytest.fixture(scope="module")
def stack(tiny):
    with local_stack(tiny("llama"), router={"max_model_len": 200}) as stack:
        yield stack


def failures(result):
    return {check["name"]: check["message"] for check in result.json["runs"][0]["checks"] if not check["passed"]}


def test_a_sound_deployment_passes_twice_and_every_token_arrives_both_times(stack, disagg):
    for _ in range(2):
        result = disagg("accuracy", "--parity", "--url", stack.url, "--json")
        assert result.status == 0, result.out
        (pair,) = result.json["runs"][0]["pairs"]
        assert pair["transfer"]["kv_tokens_received"] == sum(each["prompt_tokens"] for each in pair["prompts"])
        assert {each["compared"] for each in pair["prompts"]} == {NEW_TOKENS - 1}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_kv_under_a_right_checksum_fails(stack, disagg, monkeypatch, fault):
    kv_faults.spoil(monkeypatch, getattr(kv_faults, fault))
    result = disagg("accuracy", "--parity", "--url", stack.url, "--json")
    assert result.status == 1
    assert list(failures(result)) == ["prefill-0 -> decode-0: parity"]
    assert "diverges at position 1:" in failures(result)["prefill-0 -> decode-0: parity"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_a_wrong_window_block_or_a_wrong_state_fails(tiny, disagg, monkeypatch, family):
    with local_stack(tiny(family), router={"max_model_len": 300}) as stack:
        assert disagg("accuracy", "--parity", "--url", stack.url).status == 0
        kv_faults.spoil(monkeypatch, kv_faults.zero_last_block, when=lambda _, frame: frame.group == 0)
        result = disagg("accuracy", "--parity", "--url", stack.url, "--json")
    assert "diverges" in failures(result)["prefill-0 -> decode-0: parity"]


def test_silent_recomputation_fails_though_the_tokens_agree(stack, disagg, monkeypatch):
    make = dispatch.RouteOverride
    monkeypatch.setattr(dispatch, "RouteOverride", lambda *pair, **rest: make(alone=pair[1]) if pair else make(**rest))
    result = disagg("accuracy", "--parity", "--url", stack.url, "--json")
    assert result.status == 1
    assert list(failures(result)) == ["prefill-0 -> decode-0: transfer"]
    assert "prompt tokens itself" in result.out


def test_every_pair_and_rank_is_tried_and_only_the_bad_ones_are_named(tiny, disagg, monkeypatch):
    instances = {"prefill-0": {}, "prefill-1": {"block_size": 8}, "decode-0": {"dp": 2}}
    with local_stack(tiny("llama"), instances, router={"max_model_len": 100}) as stack:
        kv_faults.spoil(monkeypatch, kv_faults.zero_one_block, when=lambda codec, _: codec._block_sizes == [8])
        result = disagg("accuracy", "--parity", "--url", stack.url, "--json")
    assert len(result.json["runs"][0]["pairs"]) == 4
    assert list(failures(result)) == ["prefill-1 -> decode-0/0: parity", "prefill-1 -> decode-0/1: parity"]


def test_a_word_level_tokenizer_with_no_chat_template(tmp_path, disagg):
    folder = make_checkpoint("qwen3-moe", tmp_path / "model", vocab_size=100)
    for file in [*folder.glob("token*"), *folder.glob("*.jinja")]:
        file.unlink()
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(100)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    with local_stack(folder, router={"max_model_len": 100}) as stack:
        result = disagg("accuracy", "--parity", "--url", stack.url)
    assert (result.status, result.out[:6]) == (0, "PASSED")


def test_the_script_with_its_defaults_launches_checks_and_tears_down(tiny, tmp_path):
    flags = [
        "--script-variables",
        "--engine",
        "native",
        "--device",
        "cpu",
        "--parity",
        "--junit",
        tmp_path / "junit.xml",
    ]
    result = disagg_process("accuracy", *flags, "--json", env={"MODEL_NAMES": str(tiny("llama"))})
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["passed"]
    assert 'tests="2" failures="0"' in (tmp_path / "junit.xml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "kv"), [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "fp8")])
def test_on_a_real_model_noise_passes_and_one_wrong_block_does_not(disagg, monkeypatch, dtype, kv):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    instances = {
        "prefill-0": {"kv_cache_dtype": dtype},
        "decode-0": {"kv_cache_dtype": kv, "max_num_batched_tokens": 50},
    }
    with local_stack(folder, instances, router={"max_model_len": 300}, dtype=dtype, kv_cache_bytes=200 << 20) as stack:
        assert disagg("accuracy", "--parity", "--url", stack.url).status == 0
        kv_faults.spoil(monkeypatch, kv_faults.stale_block)
        assert "diverges" in disagg("accuracy", "--parity", "--url", stack.url).out


def sure(token="a", shift=0.0):
    return GreedyToken(token, {token: -0.05, "x": -4 + shift, "y": -5 + shift, "z": -6 + shift})


def test_a_near_tie_ends_the_comparison_and_is_no_divergence():
    ours, theirs = GreedyToken("a", {"a": -0.7, "b": -0.8}), GreedyToken("b", {"a": -0.8, "b": -0.7})
    found = compare_logprobs(
        [sure(), sure(), ours, sure("c")], [sure(), sure(), theirs, sure("d")], TOLERANCES["bfloat16"]
    )
    assert (found.compared, found.problem) == (2, None)


def test_a_flipped_expert_at_one_position_passes_and_the_same_shift_everywhere_fails():
    alone, tolerance = [sure()] * 8, TOLERANCES["float32"]
    assert compare_logprobs([*alone[:3], sure(shift=1), *alone[4:]], alone, tolerance).problem is None
    assert compare_logprobs([*alone[:3], *[sure(shift=1)] * 5], alone, tolerance).position == 3


def test_one_confident_wrong_token_fails_at_any_tolerance():
    for tolerance in TOLERANCES.values():
        found = compare_logprobs([sure()] * 5 + [sure("b")], [sure()] * 6, tolerance)
        assert found.position == 5
        assert "gave b for a" in found.problem


def test_the_coarsest_type_sets_the_tolerance():
    assert tolerance_for("float32", ["float32", None, "auto"]) == TOLERANCES["float32"]
    assert tolerance_for("float32", ["float32", "bfloat16"]) == tolerance_for("auto", []) == TOLERANCES["bfloat16"]
    assert tolerance_for("float16", ["fp8_e5m2"]) == TOLERANCES["fp8"]


@pytest.mark.parametrize("block", [1, 16, 128, 256])
@pytest.mark.parametrize("context", [64, 300, 40960])
def test_prompts_fit_the_context_and_span_several_blocks(block, context):
    prompts = copy_prompts([1, 2], range(10, 100), block, context)
    assert all(len(prompt) + NEW_TOKENS <= context for prompt in prompts)
    assert len({tuple(prompt) for prompt in prompts}) == len(prompts)
    if context > 2000:
        assert min(map(len, prompts)) >= 2 * block
        assert {0, 1 % block, block - 1} <= {len(prompt) % block for prompt in prompts}


@pytest.mark.slow
def test_a_model_that_takes_images_is_also_tried_with_pictures(tiny_vision, disagg, monkeypatch):
    with local_stack(tiny_vision("gemma3"), router={"max_model_len": 300}) as stack:
        result = disagg("accuracy", "--parity", "--url", stack.url, "--json")
        assert result.status == 0, result.out
        kv_faults.spoil(monkeypatch, kv_faults.swap_heads)
        spoiled = disagg("accuracy", "--parity", "--url", stack.url, "--json")
    (pair,) = result.json["runs"][0]["pairs"]
    assert [each["compared"] for each in pair["prompts"] if each["has_images"]] == [NEW_TOKENS - 1] * 2
    assert sum("with images" in problem for problem in spoiled.json["runs"][0]["pairs"][0]["problems"]) == 2
