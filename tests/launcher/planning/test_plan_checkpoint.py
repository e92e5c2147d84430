"""What a plan finds in a checkpoint's files: the weights' headers, ModelOpt's configs, and the tokenizer."""

# ruff: noqa: F811  (the fixtures are imported)

import json
import time
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.checkpoint.hub import download
from disagg.checkpoint.loader import DummyLoader, SafetensorsLoader
from disagg.kernels import reference
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.worker.loading import InstanceRanks, load_weights
from launcher.config.deployment import load_config
from launcher.planning import resolve
from launcher.planning.model import wanted_tensors
from tests.bare_engine import SETTINGS
from tests.disagg.checkpoint.test_hub import hub  # noqa: F401
from tests.disagg.layers.test_quantization import CASES, CPU, SIZES, build, checkpoints, options_of
from tests.disagg.layers.test_sparse_attention import published_v4
from tests.launcher.planning.test_plan import LLAMA_8B, SMOL, host, resolved  # noqa: F401
from tests.launcher.planning.test_plan_memory import DEEPSEEK_V3, LLAMA_70B, ranks, safetensors_header
from tests.launcher.planning.test_plan_sparse import GLM5, V4_FLASH
from tests.quantized_models import ModelOptFp8, quantize_checkpoint
from topology.errors import Refused

K_PROJ = "model.layers.1.self_attn.k_proj"
SMOL_TENSORS = [(each.source.name, "BF16", each.source.stored_shape) for each in wanted_tensors(parse_config(SMOL))]


def planned(model, **options):
    return resolve(load_config(None, {"model": str(model), "device": "cpu", **options}), trust_hardware=True)


def load(chosen, folder):
    """As a rank does. Returns the fingerprint."""
    settings = chosen.engine_settings(chosen.plan.instances[0], 0)
    model = chosen.spec.build(settings, Communicator(), Communicator())
    only_rank = InstanceRanks(0, 1, "host", None, lambda: None)
    return load_weights(model, settings, folder, CPU, only_rank, lambda _: None).fingerprint


def edit_config(folder, *removed):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))


@pytest.mark.parametrize("case", CASES)
def test_the_plan_checks_exactly_the_tensors_that_the_loader_reads(tiny, tmp_path, case):
    folder, _ = checkpoints(tiny, tmp_path, case)
    assert not any("not checked: " in note for note in planned(folder, engine="native", **options_of(case)).notes)
    read = set()

    class Recorder(DummyLoader):
        def _whole_tensor(self, name, shape, kind):
            read.add((name, shape, kind))
            return super()._whole_tensor(name, shape, kind)

    model = build(folder, **options_of(case))
    model.load(Recorder(CPU), reference)
    assert read == {(source.name, source.checkpoint_shape, kind) for source, kind in model.wanted_tensors()}


@pytest.mark.parametrize("source", ["folder", "hub"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{K_PROJ}.weight": None}, f"has no tensor {K_PROJ}.weight"),
        ({f"{K_PROJ}.weight": ("BF16", (576, 192))}, r"shape \(576, 192\) in BF16, but .* \(192, 576\)"),
        ({f"{K_PROJ}.weight": ("I32", (192, 576))}, "is I32, but config.json calls for float"),
        ({f"{K_PROJ}.weight_scale": ("F32", ())}, f"has the scale {K_PROJ}.weight_scale, which"),
    ],
)
def test_a_mismatch_is_refused_before_any_download(hub, tmp_path, source, changes, message):
    tensors = {name: rest for name, *rest in SMOL_TENSORS} | changes
    header = safetensors_header([(name, *rest) for name, rest in tensors.items() if rest])
    files = {"config.json": json.dumps(SMOL).encode(), "model.safetensors": header}
    hub.push(files)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    model = tmp_path if source == "folder" else "org/model"
    with pytest.raises(Refused, match=message):
        planned(model)
    assert planned(model, load_format="dummy").engine == "native"
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_hub_that_cannot_serve_headers_is_asked_once_and_does_not_fail_the_plan(hub):
    hub.push({"config.json": json.dumps(SMOL).encode(), "model.safetensors": safetensors_header([])})
    hub.serves_ranges = False
    assert any("not checked: the hub answers 200" in note for note in planned("org/model").notes)
    assert sum(path.endswith("/model.safetensors") for path in hub.requests) == 1


@pytest.mark.slow
def test_the_headers_of_a_huge_checkpoint_take_seconds(hub):
    wanted = wanted_tensors(parse_config(DEEPSEEK_V3))
    tensors = [(source.name, "F8_E4M3" if kind == "fp8" else "F32", source.stored_shape) for source, kind in wanted]
    assert len(tensors) > 90_000
    shards = {f"{number}.safetensors": tensors[number::163] for number in range(163)}
    index = {"weight_map": {each[0]: name for name, part in shards.items() for each in part}}
    files = {"config.json": DEEPSEEK_V3, "model.safetensors.index.json": index}
    files = {name: json.dumps(content).encode() for name, content in files.items()}
    hub.push(files | {name: safetensors_header(part) for name, part in shards.items()})
    began = time.process_time()
    chosen = planned("org/huge", device="cuda", gpu_memory="140GiB", tensor_parallel_size=8)
    assert time.process_time() - began < 10
    assert not any("not checked" in note for note in chosen.notes)


def test_v4_with_fp8_experts_loads_though_its_config_does_not_say_so(tiny, tmp_path):
    folder, _ = published_v4(tiny, tmp_path, "fp8")
    stated = planned(folder)
    edit_config(folder, "expert_dtype")
    assert load(planned(folder), folder) == load(stated, folder)
    with pytest.raises(Refused, match=r"w1\.weight has the shape"):
        planned(folder, hf_overrides={"expert_dtype": "fp4"})


def test_a_matrix_that_the_config_forgets_to_exclude_is_loaded_as_it_is_stored(tiny, tmp_path):
    source = tiny("llama", **SIZES["llama"])
    folder, _ = quantize_checkpoint(source, tmp_path, ModelOptFp8(), skip=r"1\.self_attn\.o_proj")
    spec = planned(folder).spec
    model = spec.build(SETTINGS, Communicator(), Communicator())
    model.load(SafetensorsLoader(folder, CPU), reference)
    stored = load_file(folder / "model.safetensors")["model.layers.1.self_attn.o_proj.weight"]
    assert any(torch.is_tensor(data := getattr(each, "data", None)) and data.equal(stored) for each in model.modules())
    assert spec.quantization.scheme_of("model.layers.0.self_attn.o_proj")


def test_a_rank_refuses_an_ignored_scale_that_the_plan_could_not_see(tiny, tmp_path):
    _, twin = quantize_checkpoint(tiny("llama", **SIZES["llama"]), tmp_path, ModelOptFp8())
    chosen = planned(twin)
    tensors = load_file(twin / "model.safetensors") | {f"{K_PROJ}.weight_scale": torch.tensor(2.0)}
    save_file(tensors, twin / "model.safetensors")
    with pytest.raises(Refused, match="has the scale"):
        load(chosen, twin)


def test_hf_quant_config_comes_from_the_hub_and_is_part_of_the_fingerprint(tiny, tmp_path, hub):
    folder, _ = quantize_checkpoint(tiny("llama", **SIZES["llama"]), tmp_path, ModelOptFp8(), skip=r"layers\.0\.mlp")
    edit_config(folder, "quantization_config")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    fingerprints = set()
    for kv in ("FP8", None):
        stated = {"quant_algo": "FP8", "kv_cache_quant_algo": kv, "exclude_modules": ["model.layers.0.mlp*"]}
        commit = hub.push(files | {"hf_quant_config.json": json.dumps({"quantization": stated}).encode()})
        chosen = planned("org/model", revision=commit)
        assert chosen.spec.quantization.scheme_of(K_PROJ).has_one_scale
        fingerprints.add(load(chosen, download("org/model", commit, weights=True)))
    assert len(fingerprints) == 2


NVFP4_WEIGHTS = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.self_attn*"]},
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {f"model.layers.{index}.mlp": {"quant_algo": "NVFP4"} for index in range(80)},
        },
        {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": NVFP4_WEIGHTS}},
            "ignore": ["lm_head", "re:.*self_attn"],
        },
    ],
)
def test_nvfp4_goes_to_vllm_at_its_true_size(resolved, config):
    model = LLAMA_70B | {"quantization_config": config}
    chosen = resolved(model, gpu_memory="80GiB")
    mlps = 80 * 3 * 8192 * 28672
    assert chosen.engine == "vllm"
    assert ranks(chosen)[0]["weights_bytes"] == pytest.approx(mlps * 4.5 / 8 + (70.554e9 - mlps) * 2, rel=0.001)
    with pytest.raises(Refused, match=r"(?i)nvfp4.*\n.*\n  --engine vllm$"):
        resolved(model, gpu_memory="80GiB", engine="native")


def test_a_repack_of_v4_has_nvfp4_experts_beside_its_fp8_blocks(resolved):
    config = V4_FLASH["quantization_config"] | {"moe_quant_algo": "NVFP4", "ignore": ["*.attn.*"]}
    chosen = resolved(V4_FLASH | {"quantization_config": config}, gpu_memory="268GiB")
    experts = 43 * 256 * 3 * 4096 * 2048 * 4.5 / 8
    assert chosen.engine == "vllm" and 7e9 < ranks(chosen)[0]["weights_bytes"] - experts < 10e9


def test_a_long_ignore_list_takes_no_time(resolved):
    ignored = [f"model.layers.{layer}.part_{part}" for layer in range(78) for part in range(10)]
    config = GLM5["quantization_config"] | {"modules_to_not_convert": ignored}
    began = time.process_time()
    resolved(GLM5 | {"quantization_config": config}, gpu_memory="140GiB", tensor_parallel_size=8)
    assert time.process_time() - began < 10


@pytest.fixture(params=["folder", "hub"])
def with_files(request, hub, tmp_path):
    """Plans a model that has these files, as in a default install."""

    def plan(files, **options):
        files = {name: json.dumps(content).encode() for name, content in (files | {"config.json": SMOL}).items()}
        if request.param == "hub":
            return planned("org/model", revision=hub.push(files), **options)
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        return planned(tmp_path, **options)

    with patch("launcher.planning.tokenizer.find_spec", return_value=None):
        yield plan


def test_a_missing_tokenizer_gets_a_note(with_files):
    assert any("has no tokenizer" in note for note in with_files({"vocab.json": {}}).notes)
    assert not any("tokenizer" in note for note in with_files({"vocab.json": {}, "merges.txt": ""}).notes)


def test_a_tokenizer_in_python_needs_vllm_and_trust(with_files):
    classes = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    kimi = {"tiktoken.model": "", "tokenizer_config.json": {"auto_map": classes}}
    with pytest.raises(Refused, match=r"is Python code.*\n.*\n  --trust-remote-code$"):
        with_files(kimi)
    assert with_files(kimi, trust_remote_code=True).engine == "vllm"
    with pytest.raises(Refused, match=r"is Python code.*tokenizer.json.*\n.*\n  --engine vllm --trust-remote-code$"):
        with_files(kimi, engine="native")
    assert with_files(kimi | {"tokenizer.json": {}}).engine == "native"


@pytest.mark.parametrize(
    ("name", "library"),
    [("tokenizer.model", "sentencepiece"), ("tiktoken.model", "tiktoken"), ("tekken.json", "mistral-common")],
)
def test_a_vocabulary_that_needs_another_library_goes_to_vllm(with_files, name, library):
    files = {name: {"config": {"version": "v7"}}}
    chosen = with_files(files)
    assert chosen.engine == "vllm" and f"pip install {library}" in chosen.engine_reason
    with patch("launcher.planning.tokenizer.find_spec"):
        assert with_files(files).engine == "native"
    assert with_files(files | {"tokenizer.json": {}}).engine == "native"


def test_a_tekken_version_with_no_template_gets_a_note(with_files):
    def is_noted(version, more_files, **options):
        files = {"tekken.json": {"config": {"version": version}, "special_tokens": []}} | more_files
        return any("--chat-template" in note for note in with_files(files, **options).notes)

    assert is_noted("v15", {}) and not is_noted("v13", {})
    assert not is_noted("v15", {}, chat_template="{{ messages }}") and not is_noted("v15", {}, engine="vllm")
    assert not is_noted("v15", {"chat_template.jinja": "{{ messages }}"})
