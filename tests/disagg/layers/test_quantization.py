"""Quantized checkpoints give the answers of the weights that they stand for."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import DummyLoader, SafetensorsLoader
from disagg.kernels import reference
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.models.base import UnsupportedModel
from tests.answers import assert_greedy_like_transformers, logprob_errors
from tests.local_stack import SETTINGS, local_stack, random_prompt
from tests.quantized_models import (
    BLOCK,
    GROUP,
    Awq,
    CompressedTensors,
    Fp8AtLoad,
    Fp8Blocks,
    Gptq,
    ModelOptFp8,
    Mxfp4,
    quantize_checkpoint,
)
from topology.errors import Refused

CPU = torch.device("cpu")
FLOAT8 = dict(layout="float-quantized", num_bits=8, type="float")
INT4 = dict(layout="pack-quantized", num_bits=4, type="int")
SIZES = {
    "llama": dict(intermediate_size=112),  # seven groups, so TP ranks get uneven parts
    "qwen2": {},  # its width of 100 ends in a part-filled block
    "qwen3-moe": dict(intermediate_size=96, moe_intermediate_size=48),
    "mixtral": dict(intermediate_size=48),
    "deepseek-v3": dict(intermediate_size=96, moe_intermediate_size=48),
    "gpt-oss": dict(intermediate_size=96),
    "granite-moe": {},
    "qwen3.5": dict(intermediate_size=96, linear_value_head_dim=16),
}
TP = {"prefill-0": dict(tp=2, block_size=8), "decode-0": {}}
EXPERTS = {"prefill-0": dict(tp=2), "decode-0": dict(dp=2, expert_parallel=True)}
CASES = {
    "fp8 blocks, latent attention": ("deepseek-v3", Fp8Blocks(), EXPERTS),
    "fp8 blocks, part-filled": ("qwen2", Fp8Blocks(), TP),
    "fp8 blocks, delta net": ("qwen3.5", Fp8Blocks(modules_to_not_convert=["in_proj_a", "in_proj_b"]), TP),
    "fp8 at load": ("granite-moe", Fp8AtLoad(), TP),
    "modelopt fp8": ("qwen3-moe", ModelOptFp8(), TP),
    "modelopt fp8 by channel": ("llama", ModelOptFp8("FP8_PER_CHANNEL_PER_TOKEN"), TP),
    "compressed fp8 by tensor": ("qwen2", CompressedTensors(**FLOAT8, strategy="tensor"), TP),
    "compressed fp8 by channel": ("mixtral", CompressedTensors(**FLOAT8, strategy="channel"), TP),
    "compressed fp8 by block": ("llama", CompressedTensors(**FLOAT8, strategy="block", block_structure=BLOCK), TP),
    "compressed int4": ("deepseek-v3", CompressedTensors(**INT4, strategy="group", group_size=GROUP), TP),
    "compressed int4 with zeros": (
        "qwen3-moe",
        CompressedTensors(**INT4, strategy="group", group_size=GROUP, symmetric=False),
        EXPERTS,
    ),
    "compressed int4 by channel": ("qwen2", CompressedTensors(**INT4, strategy="channel"), TP),
    "awq": ("mixtral", Awq(modules_to_not_convert=["gate"]), TP),
    "gptq": ("llama", Gptq(dynamic={"lm_head": {}, "-:.*visual.*": {}}), TP),
    "gptq with zeros and an order": ("qwen3-moe", Gptq(sym=False, desc_act=True), TP),
    "mxfp4": ("gpt-oss", Mxfp4(), EXPERTS),
}


def checkpoints(tiny, tmp_path, case):
    family, weight_format, _ = CASES[case]
    return quantize_checkpoint(tiny(family, **SIZES[family]), tmp_path, weight_format)


def build(folder, tp=1, rank=0, **options):
    settings = replace(SETTINGS, tp=tp, **options)
    return parse_config(read_config(str(folder))).build(settings, Communicator(rank, tp), Communicator())


def options_of(case):
    return dict(quantization="fp8") if case == "fp8 at load" else {}


@pytest.mark.parametrize("case", CASES)
def test_a_format_matches_transformers_through_the_handoff_at_unequal_tp(tiny, tmp_path, case):
    folder, twin = checkpoints(tiny, tmp_path, case)
    with local_stack(folder, CASES[case][2], **options_of(case)) as stack:
        assert_greedy_like_transformers(stack, twin, [random_prompt(5), random_prompt(70)], max_tokens=6)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_format_on_the_gpu(tiny, tmp_path, case):
    folder, twin = checkpoints(tiny, tmp_path, case)
    options = dict(device="cuda", dtype="bfloat16", kv_cache_dtype="bfloat16", max_num_batched_tokens=1024)
    with local_stack(folder, **options, max_num_seqs=8, **options_of(case)) as stack:
        errors, regrets = logprob_errors(stack, twin, [random_prompt(length) for length in (5, 70, 600)], max_tokens=20)
        tolerance = 0.16 if "fp8" in case else 0.08  # fp8's activations are rounded too
        assert errors.mean() < tolerance and regrets.mean() < tolerance


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_model_knows_its_size_and_can_have_dummy_weights(tiny, tmp_path, case):
    folder, twin = checkpoints(tiny, tmp_path, case)
    model = build(folder, tp=2, rank=1, dtype="bfloat16", **options_of(case))
    model.load(DummyLoader(CPU), reference)
    held = {}
    for value in (value for module in model.modules() for value in vars(module).values()):
        for tensor in filter(torch.is_tensor, [value, *getattr(value, "__dict__", {}).values()]):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    of_rope = (value for module in model.modules() if hasattr(module, "cos_sin") for value in vars(module).values())
    tables = {tensor.untyped_storage().data_ptr() for tensor in filter(torch.is_tensor, of_rope)}
    assert model.weight_bytes() == sum(size for address, size in held.items() if address not in tables)
    assert model.weight_bytes() < build(twin, tp=2, rank=1, dtype="bfloat16").weight_bytes()


def test_modelopt_gives_each_module_its_own_algorithm(tiny, tmp_path):
    by_block = ModelOptFp8("FP8_PB_WO")
    by_block.pattern = re.compile(r".*\.mlp\..*weight")
    layers = {f"model.layers.{index}.mlp": {"quant_algo": "fp8_pb_wo"} for index in range(2)}
    stated = ModelOptFp8("MIXED_PRECISION", quantized_layers=layers).config
    folder, twin = quantize_checkpoint(tiny("llama", intermediate_size=272), tmp_path, by_block, skip=r"[2-9]\.mlp")
    (folder / "config.json").write_text(json.dumps(read_config(str(folder)) | {"quantization_config": stated}))
    with local_stack(folder, {"colocated-0": {}}) as stack:
        assert_greedy_like_transformers(stack, twin, [random_prompt(20)], max_tokens=2)


def test_the_ignore_list_takes_names_and_regular_expressions(tiny, tmp_path):
    ignore = ["model.language_model.layers.0.mlp.down_proj", r"re:.*layers\.1\.self_attn"]
    weight_format = CompressedTensors(**INT4, ignore=ignore, strategy="group", group_size=GROUP)
    source = tiny("llama", **SIZES["llama"])
    folder, twin = quantize_checkpoint(source, tmp_path, weight_format, skip=r"0\.mlp\.down|1\.self_attn")
    with local_stack(folder, {"colocated-0": {}}) as stack:
        assert_greedy_like_transformers(stack, twin, [random_prompt(20)], max_tokens=2)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (ModelOptFp8("NVFP4").config, "ModelOpt to NVFP4"),
        (Fp8Blocks(moe_quant_algo="NVFP4").config, "ModelOpt to NVFP4"),
        (ModelOptFp8("W4A8_AWQ").config, "W4A8_AWQ"),
        (Gptq(bits=8).config, "8 bits"),
        (Gptq(checkpoint_format="marlin").config, "marlin"),
        (Gptq(format="bitblas").config, "bitblas"),
        ({"quant_method": "awq", "format": "gemv"}, "gemm"),
        (Gptq(dynamic={"-:(": {}}).config, "pattern"),
        (Gptq(dynamic={"+:.*mlp": {"bits": 8}}).config, "dynamic"),
        (Awq(version="gemv").config, "gemm"),
        (Awq(group_size=24).config, "groups of 24"),
        (CompressedTensors("int-quantized", num_bits=8, type="int", strategy="channel").config, "int8"),
        ({"quant_method": "fp8", "weight_block_size": "big"}, "wrong kind"),
        ("fp8", "wrong kind"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(tiny, config, named):
    with pytest.raises(UnsupportedModel, match=named):
        parse_config(read_config(str(tiny("llama"))) | {"quantization_config": config})


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
def test_the_second_gptq_format_stores_its_zeros_as_they_are(tiny, key):
    config = read_config(str(tiny("llama"))) | {"quantization_config": Gptq(sym=False, **{key: "gptq_v2"}).config}
    assert parse_config(config).quantization.scheme_of("model.layers.0.mlp.up_proj").zero_offset == 0


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (Awq(group_size=32).config, dict(tp=4, rank=3), r"split a quantization group of .*o_proj"),
        (Mxfp4().config, dict(tp=4, rank=3), "TP 4 would split a quantization group"),
        (Awq(modules_to_not_convert=["k_proj"]).config, {}, r"k_proj and .* not quantized alike"),
        (Awq().config, dict(quantization="fp8"), "needs a 16-bit checkpoint"),
    ],
)
def test_what_cannot_be_built_is_refused_before_any_weights_are_read(tiny, tmp_path, config, options, message):
    changes = {"quantization_config": config, "intermediate_size": 96}
    (tmp_path / "config.json").write_text(json.dumps(read_config(str(tiny("llama"))) | changes))
    with pytest.raises(Refused, match=message):
        build(tmp_path, **options)


@pytest.mark.parametrize(
    ("case", "suffix", "spoil", "message"),
    [
        ("fp8 blocks, part-filled", "weight_scale_inv", None, "has no tensor {}"),
        ("fp8 blocks, part-filled", "weight_scale_inv", lambda x: x[1:], "{} has the shape"),
        ("fp8 blocks, part-filled", "weight", lambda x: x.float(), "{} is F32"),
        ("gptq with zeros and an order", "g_idx", lambda x: x + 1, "g_idx of .*k_proj names a group"),
        ("gptq with zeros and an order", "g_idx", lambda x: x.flip(0), "g_idx of .*k_proj differs"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, case, suffix, spoil, message):
    folder, _ = checkpoints(tiny, tmp_path, case)
    tensors, name = load_file(folder / "model.safetensors"), f"model.layers.1.self_attn.k_proj.{suffix}"
    tensor = tensors.pop(name)
    save_file(tensors | ({name: spoil(tensor)} if spoil else {}), folder / "model.safetensors")
    with pytest.raises(Refused, match=message.format(name)):
        build(folder).load(SafetensorsLoader(folder, CPU), reference)
