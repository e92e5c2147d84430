"""What a plan says of memory, for both engines and for models that only vLLM runs."""

# ruff: noqa: F811  (the fixtures are imported)

import json
import re
from math import prod

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.config.deployment import load_config
from launcher.planning import plan_json, plan_table, resolve
from launcher.vllm.command import preview_commands
from tests.disagg.checkpoint.test_hub import hub  # noqa: F401
from tests.launcher.planning.test_plan import LLAMA_8B, MIXTRAL, QWEN, host, plan, resolved, shape  # noqa: F401
from topology.errors import Refused
from topology.inventory import GIB, MIB

LLAMA_70B = shape("Llama", 8192, 28672, 80, 64, 8, 128256, 131072)
DEEPSEEK_V3 = shape(
    "DeepseekV3", 7168, 18432, 61, 128, 128, 129280, 163840, model_type="deepseek_v3",
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
    first_k_dense_replace=3, routed_scaling_factor=2.5, n_group=8, topk_group=4,
    quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
)  # fmt: skip
GEMMA3_27B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "vision_config": dict(
        hidden_size=1152, intermediate_size=4304, num_hidden_layers=27, image_size=896, patch_size=14
    ),
    "text_config": shape("Gemma3", 5376, 21504, 62, 32, 16, 262208, 131072, head_dim=128, sliding_window=1024),
}
QWEN35_9B = shape(
    "Qwen3_5", 4096, 12288, 32, 16, 4, 248320, 262144, head_dim=256, linear_conv_kernel_dim=4,
    linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
)  # fmt: skip
NOVEL = shape("Novel", 1024, 4096, 2, 8, 2, 1024, 4096)
# Name, dtype and shape. Loaded in 16 bits: 2 + 4 MiB that TP divides, and 8 MiB of experts.
NOVEL_TENSORS = [
    ("model.embed_tokens.weight", "F32", [1024, 1024]),
    ("model.layers.0.mlp.qweight", "I32", [1024, 1024]),
    ("model.layers.1.mlp.experts.0.weight", "BF16", [4096, 1024]),
    ("model.layers.2.draft.weight", "BF16", [4096, 1024]),  # past the last layer, so not loaded
    ("model.layers.0.attn.bias", "F32", [1, 1, 1024, 1024]),  # a causal mask, as GPT-2 stores it
]


def safetensors_header(tensors):
    """A file's start. The weights never follow, so a plan that read them would fail."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, dtype, size in tensors:
        end = offset + prod(size) * int(re.search(r"\d+", dtype)[0]) // 8
        header[name] = {"dtype": dtype, "shape": size, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def ranks(chosen):
    return [instance["ranks"][0] for instance in plan_json(chosen)["instances"]]


def vllm_value(chosen, flag):
    words = preview_commands(chosen)["decode-0"].words
    return words[words.index(flag) + 1] if flag in words else None


@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_deepseek_v3_is_sized_from_its_config_alone(resolved, engine):
    options = {"engine": engine, "expert_parallel": True}
    with pytest.raises(Refused, match=r"6[23]\d\.\d GiB weights[\s\S]*-tp 16 --decode-tp 16  \(takes 32 GPUs"):
        resolved(DEEPSEEK_V3, gpu_memory="80GiB", **options)
    prefill, decode = ranks(resolved(DEEPSEEK_V3, gpu_memory="140GiB", prefill={"tp": 8}, decode={"dp": 8}, **options))
    assert prefill["weights_bytes"] == pytest.approx(671e9 / 8, rel=0.02)
    assert decode["weights_bytes"] == pytest.approx(654e9 / 8 + 19e9, rel=0.02)  # only experts are divided
    assert prefill["kv_cache_bytes"] / prefill["kv_tokens"] == pytest.approx(61 * 576 * 2, rel=0.001)


def test_the_table_and_the_json_show_each_ranks_capacity(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    arguments = f"{tmp_path} --gpu-memory 80GiB --decode-tp 2 --kv-cache-memory 32GiB"
    rows = [line.split()[8:] for line in plan(arguments)[1].splitlines()[1:3]]
    assert rows == [["15.0", "GiB", "32.0", "GiB", "262,144", "2.0"], ["7.5", "GiB", "32.0", "GiB", "524,288", "4.0"]]
    report = json.loads(plan(f"{arguments} --json")[1])
    assert report["memory_checked"]
    assert [(rank["gpu"], rank["kv_tokens"]) for rank in report["instances"][1]["ranks"]] == [(1, 524288), (2, 524288)]


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(8, 130), st.sampled_from(["native", "vllm"]), st.sampled_from([None, 32768]))
def test_the_tp_that_a_refusal_names_is_the_smallest_that_fits(resolved, gib, engine, length):
    def attempt(tp):
        return resolved(LLAMA_70B, gpu_memory=f"{gib}G", engine=engine, max_model_len=length, tensor_parallel_size=tp)

    with pytest.raises(Refused, match="does not fit") as refusal:
        attempt(1)
    named = re.search(r"\n  --prefill-tp \d+ --decode-tp (\d+)", str(refusal.value))
    if named:
        attempt(int(named[1]))
    with pytest.raises(Refused, match="does not fit"):
        attempt(int(named[1]) // 2 if named else 32)


def test_remedies_are_ones_that_would_work(resolved):
    with pytest.raises(Refused, match="--gpu-memory 80 is in bytes"):
        resolved(LLAMA_8B, gpu_memory="80")
    with pytest.raises(Refused, match="--num-gpus 2 --gpu-memory 24GiB"):
        resolved(LLAMA_8B, gpu_memory="24GiB", num_gpus=1, share_gpus=True)


@pytest.mark.parametrize("files", ["folder", "hub", "sharded hub"])
def test_an_unknown_architecture_is_sized_from_safetensors_headers(hub, tmp_path, files):
    content = {"config.json": json.dumps(NOVEL).encode(), "model.safetensors": safetensors_header(NOVEL_TENSORS)}
    model = f"org/{files.replace(' ', '-')}"
    if files == "sharded hub":
        del content["model.safetensors"]
        shards = {tensor[0]: f"{number}.safetensors" for number, tensor in enumerate(NOVEL_TENSORS)}
        content |= {shards[tensor[0]]: safetensors_header([tensor]) for tensor in NOVEL_TENSORS}
        content["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    hub.push(content)
    if files == "folder":
        model = str(tmp_path)
        for name, data in content.items():
            (tmp_path / name).write_bytes(data)

    options = {"model": model, "gpu_memory": "8GiB", "prefill": {"tp": 2}, "decode": {"dp": 4}}
    chosen = resolve(load_config(None, options), trust_hardware=True)
    assert [rank["weights_bytes"] for rank in ranks(chosen)] == [(3 + 4) * MIB, (6 + 2) * MIB]
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize(
    "options",
    [
        {"vllm_args": "-q fp8"},
        {"vllm_args": "--seed 1", "quantization": "fp8"},
        {"vllm_args": "--cpu_offload_gb=64"},
        {"vllm_args": "--gpu-memory-utilization .85 --quantization fp8", "gpu_memory_utilization": 0.2},
        {"vllm_args": "--quantization fp8", "kv_cache_memory": "4GiB", "gpu_memory_utilization": 0.2},
    ],
)
def test_vllm_args_that_make_a_model_fit_are_counted(resolved, options):
    with pytest.raises(Refused, match="--prefill-tp 2 --decode-tp 2"):
        resolved(LLAMA_70B, gpu_memory="80GiB", vllm_args="--seed 1")
    assert plan_json(resolved(LLAMA_70B, gpu_memory="80GiB", **options))["memory_checked"]


def test_vllm_divides_experts_over_data_parallel_ranks(resolved):
    chosen = resolved(MIXTRAL, engine="vllm", gpu_memory="80GiB", prefill={"tp": 2}, decode={"dp": 2})
    assert ranks(chosen)[1]["weights_bytes"] == pytest.approx(45 * GIB, rel=0.01)


@pytest.mark.parametrize(
    ("model", "options", "note"),
    [
        (LLAMA_70B, {"gpu_memory": None, "num_gpus": 2}, "Give it with --gpu-memory"),
        (LLAMA_70B, {"vllm_args": ["--hf-overrides", '{"num_hidden_layers": 1}']}, "--hf-overrides in vllm_args"),
        (LLAMA_70B, {"vllm_args": "--quantization novel"}, "quantized by novel is not known"),
        (NOVEL, {}, "no safetensors that can be read"),
    ],
)
def test_what_cannot_be_checked_is_said(resolved, tmp_path, model, options, note):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    report = plan_json(resolved(model, **{"gpu_memory": "80GiB"} | options))
    assert not report["memory_checked"]
    assert any("Memory is not checked" in each and note in each for each in report["notes"])


def test_vllm_shortens_a_default_context_and_is_refused_one_that_cannot_fit(resolved):
    options = {"engine": "vllm", "gpu_memory": "24GiB"}
    assert vllm_value(resolved(LLAMA_8B, **options), "--max-model-len") == "auto"
    assert vllm_value(resolved(QWEN, **options), "--max-model-len") is None
    with pytest.raises(Refused, match=r"16\.0 GiB KV"):
        resolved(LLAMA_8B, vllm_args="--max-model-len 128K", **options)
    with pytest.raises(Refused, match="--decode-kv-cache-memory 2049MiB"):
        resolved(LLAMA_8B, max_model_len=16384, kv_cache_memory="1GiB", **options)
    assert "may refuse to start" in resolved(LLAMA_8B, max_model_len=50000, **options).notes[-1]


def test_a_window_is_estimated_and_never_refused(resolved, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(safetensors_header(NOVEL_TENSORS))
    windowed = NOVEL | {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"]}
    chosen = resolved(windowed, gpu_memory="8GiB", kv_cache_memory="50MiB")
    assert ranks(chosen)[0]["full_length_sequences"] == pytest.approx(10, rel=0.01)  # 1 + 4 MiB each
    chosen = resolved(windowed, gpu_memory="8GiB", kv_cache_memory="1MiB", max_model_len=4096)
    assert "may refuse to start" in chosen.notes[-1]


def test_vllm_is_sized_by_the_layers_that_cache_kv_and_never_refused_for_it(resolved, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(safetensors_header(NOVEL_TENSORS))
    quantized = QWEN35_9B | {"quantization_config": {"quant_method": "fp8"}}
    chosen = resolved(quantized, engine="vllm", gpu_memory="80GiB", kv_cache_memory="1GiB", max_model_len=65536)
    assert ranks(chosen)[0]["kv_tokens"] == GIB // (8 * 2 * 4 * 256 * 2) - 16  # one layer in four has KV
    assert "may refuse to start" in chosen.notes[-1]


def test_tp_must_suit_every_kind_of_layer(resolved, host):
    with pytest.raises(Refused, match=r"TP can be 1, 2\.\n"):
        resolved(QWEN35_9B | {"linear_num_key_heads": 2}, num_gpus=8, tensor_parallel_size=4)
    with pytest.raises(Refused, match=r"GiB\.\n(?!.*\n  --prefill-tp)"):
        resolved(QWEN35_9B | {"linear_num_key_heads": 2}, gpu_memory="8GiB")

    gemma4 = shape("Gemma4", 768, 1024, 6, 12, 12, 262144, 4096, head_dim=64, attention_k_eq_v=True)
    with pytest.raises(Refused, match=r"TP can be 1, 2, 4, 12\.\n"):
        resolved(gemma4 | {"num_global_key_value_heads": 4}, num_gpus=8, tensor_parallel_size=3)
    host(2, capability=(7, 5))
    with pytest.raises(Refused, match="Heads of 512"):
        resolved(gemma4)


def test_a_vision_model_goes_to_vllm_only_if_the_built_in_engine_would_not_take_its_images(resolved, monkeypatch):
    unknown_tower = {"architectures": ["Qwen3VLForConditionalGeneration"], "vision_config": {}, "text_config": LLAMA_8B}

    def choice(installed, model=unknown_tower, **options):
        monkeypatch.setattr("launcher.planning.engines.find_vllm", lambda command: [command] if installed else None)
        chosen = resolved(model, gpu_memory="80GiB", **options)
        return chosen.engine, any("for text only" in note for note in chosen.notes)

    assert choice(installed=True) == choice(installed=False, vllm_command="/opt/vllm") == ("vllm", False)
    assert choice(installed=False) == choice(installed=True, engine="native") == ("native", True)
    assert choice(installed=True, model=GEMMA3_27B) == ("native", False)


@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_quantization_halves_the_matrices_and_reaches_the_engine(resolved, engine):
    chosen = resolved(LLAMA_8B, engine=engine, gpu_memory="80GiB", quantization="FP8")
    assert 8.0e9 < ranks(chosen)[0]["weights_bytes"] < 9.2e9  # the embeddings, 1.05e9 numbers, may stay in 16 bits
    assert chosen.engine_settings(chosen.plan.instances[0], 0).quantization == "fp8"
    if engine == "vllm":
        assert vllm_value(chosen, "--quantization") == "fp8"


def test_a_quantized_checkpoint_is_refused_only_what_its_groups_rule_out(resolved):
    awq = {"quantization_config": {"quant_method": "awq", "group_size": 128}}
    narrow_heads = LLAMA_70B | awq | {"head_dim": 32}  # at TP 32, a rank has half a group of o_proj's inputs
    with pytest.raises(Refused, match="would split a quantization group"):
        resolved(narrow_heads, gpu_memory="80GiB", tensor_parallel_size=32)
    with pytest.raises(Refused, match=r"GiB\.\nOn other hardware"):
        resolved(narrow_heads, gpu_memory="2GiB")
    with pytest.raises(Refused, match="--quantization fp8 needs a 16-bit checkpoint"):
        resolved(LLAMA_8B | awq, gpu_memory="80GiB", quantization="fp8")

    mixed = {"quantization_config": awq["quantization_config"] | {"modules_to_not_convert": ["q_proj"]}}
    chosen = resolved(LLAMA_8B | mixed, gpu_memory="80GiB")
    assert chosen.engine == "vllm" and chosen.engine_reason.endswith("are not quantized alike")


def test_on_a_shared_gpu_decode_gets_the_kv_that_prefill_has_no_use_for(resolved):
    def kv_tokens(**options):
        chosen = resolved(LLAMA_8B, gpu_memory="80GiB", share_gpus=True, max_num_seqs=256, **options)
        return [rank["kv_tokens"] for rank in ranks(chosen)]

    equal = kv_tokens(max_model_len=16384, colocated=True)
    prefill, decode = kv_tokens(max_model_len=16384)
    assert equal[0] == equal[1]
    assert 3 * 16384 <= prefill < 4 * 16384
    assert prefill + decode == pytest.approx(sum(equal), abs=32)
    assert kv_tokens() == kv_tokens(colocated=True)  # a full-length prompt needs all of prefill's half


def test_a_launch_goes_by_the_real_gpus(resolved, host):
    host(2, 24 * GIB)
    with pytest.raises(Refused, match=r"of its 24\.0 GiB"):
        resolved(MIXTRAL, trust=False, engine="vllm", vllm_command="sh", gpu_memory="200GiB")


def test_the_rope_table_takes_its_memory_from_the_cache(resolved):
    options = dict(gpu_memory="80GiB", max_num_seqs=256)
    short, long = (ranks(resolved(LLAMA_8B, **options, max_model_len=n))[1] for n in (65536, 131072))
    assert short["kv_cache_bytes"] - long["kv_cache_bytes"] == pytest.approx(65536 * 128 * 4, abs=8)


def test_host_caches_are_checked_only_against_the_host_that_is_planned_for(resolved, host):
    for elsewhere in ({"gpu_memory": "80GiB"}, {"num_gpus": 2}):
        notes = resolved(LLAMA_8B, host_cache_memory="64GiB", **elsewhere).notes
        assert any("host caches are not checked" in note for note in notes)
    host(2)
    with pytest.raises(Refused, match=r"need 128.0 GiB on host, which has 32.0 GiB"):
        resolved(LLAMA_8B, host_cache_memory="64GiB")


def test_gpus_share_a_quarter_of_free_memory_as_a_host_cache_by_default(resolved, host):
    def shares(**options):
        return [rank["host_cache_bytes"] / GIB for rank in ranks(resolved(LLAMA_8B, **options))]

    def num_pools(**options):
        chosen = resolved(LLAMA_8B, **options)
        return len({share.name for each in chosen.plan.instances for share in chosen.host_pool_shares(each)})

    assert "Host cache: left out" in plan_table(resolved(LLAMA_8B, gpu_memory="80GiB"))
    host(4)
    assert shares() == [2, 2] and "Host cache: 4.0 GiB on each node" in plan_table(resolved(LLAMA_8B))
    assert shares(prefill={"host_cache_memory": "16GiB"}) == [16, 1]
    assert shares(host_cache_memory=0) == shares(prefix_caching=False) == [0, 0]
    assert "Host cache" not in plan_table(resolved(LLAMA_8B, host_cache_memory="0"))
    assert [num_pools(), num_pools(decode={"block_size": 32}), num_pools(decode={"tp": 2})] == [1, 2, 3]


def test_a_size_that_lacks_its_unit_is_shown_to_be_bytes(resolved, tmp_path):
    with pytest.raises(Refused, match="--host-cache-memory 64 is in bytes"):
        resolved(LLAMA_8B, num_gpus=2, decode={"host_cache_memory": 64})
    (tmp_path / "nodes.yaml").write_text("nodes: [{name: a, gpus: 2, gpu_memory: 80}]")
    with pytest.raises(Refused, match="of its 80 bytes"):
        resolved(LLAMA_8B, inventory=tmp_path / "nodes.yaml")


@pytest.mark.parametrize("value", ["0", "0.5", "many"])
def test_a_block_size_that_makes_no_sense_is_left_for_vllm_to_report(resolved, value):
    chosen = resolved(QWEN, gpu_memory="80GiB", vllm_args=["--block-size", value])
    assert preview_commands(chosen)["decode-0"].words.count(value) == 1


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (LLAMA_8B, {}, 1024),
        (LLAMA_8B, dict(max_num_seqs=40), 40),
        (LLAMA_8B, dict(max_num_batched_tokens=512), 512),
        (LLAMA_8B, dict(kv_cache_memory="12GiB"), 512),
        (LLAMA_70B, dict(tp=2), 256),
        (MIXTRAL, dict(dp=8, expert_parallel=True), 512),
    ],
)
def test_batch_slots_are_added_while_they_cost_little_kv(resolved, model, options, expected):
    layout = {key: options[key] for key in ("tp", "dp") if key in options}
    common = {key: value for key, value in options.items() if key not in layout}
    common |= dict(gpu_memory="80GiB", prefill=layout, decode=layout)
    chosen = resolved(model, **common)
    instance = plan_json(chosen)["instances"][1]
    assert instance["max_num_seqs"] == chosen.section_settings("decode").max_num_seqs == expected
    smallest = plan_json(resolved(model, **common | dict(max_num_seqs=min(expected, 256))))["instances"][1]
    assert 0.99 <= instance["ranks"][0]["kv_cache_bytes"] / smallest["ranks"][0]["kv_cache_bytes"] <= 1
