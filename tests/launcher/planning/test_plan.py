import json
import subprocess
import sys

import huggingface_hub.constants
import pytest

from disagg.checkpoint.hub import ModelUnavailable, download, read_config
from disagg.models import parse_config
from disagg.settings import EngineSettings
from launcher.cli import main
from launcher.config.deployment import load_config
from launcher.planning import hardware, native_planner, resolve
from launcher.planning.memory import weight_bytes
from topology.errors import Refused
from topology.inventory import GIB, Gpu, Node


def shape(architecture, hidden, mlp, layers, heads, kv_heads, vocab, positions, **rest):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": positions}
    return {"architectures": [f"{architecture}ForCausalLM"], **sizes, **attention, **rest}


SMOL = shape("Llama", 576, 1536, 30, 9, 3, 49152, 8192, tie_word_embeddings=True)
QWEN = shape("Qwen3", 1024, 3072, 28, 16, 8, 151936, 40960, tie_word_embeddings=True)
LLAMA_8B = shape("Llama", 4096, 14336, 32, 32, 8, 128256, 131072)
MIXTRAL = shape("Mixtral", 4096, 14336, 32, 32, 8, 32000, 32768, num_local_experts=8, num_experts_per_tok=2)
DEEPSEEK_LITE = shape(
    "DeepseekV2", 2048, 10944, 27, 16, 16, 102400, 163840,
    q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408,
    first_k_dense_replace=1, routed_scaling_factor=1.0,
)  # fmt: skip
FOREIGN = {"architectures": ["LlavaForConditionalGeneration"], "text_config": {"num_attention_heads": 8}}
H100 = 81559 << 20


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    """Sets the host's GPUs; there are none at first. The hub is offline and its cache empty."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def equip(count, memory=H100, capability=None):
        gpus = tuple(
            Gpu(index, f"GPU-{index}", memory, memory - GIB // 2, capability=capability) for index in range(count)
        )
        monkeypatch.setattr(hardware, "local_node", lambda **_: Node("host", gpus, (0, 1, 2, 3), 32 * GIB))

    equip(0)
    return equip


@pytest.fixture
def resolved(tmp_path):
    def resolved(model, trust=True, **options):
        (tmp_path / "config.json").write_text(json.dumps(model))
        return resolve(load_config(None, {"model": str(tmp_path), **options}), trust_hardware=trust)

    return resolved


@pytest.fixture
def plan(monkeypatch, capsys):
    def plan(arguments):
        monkeypatch.setattr(sys, "argv", ["disagg", "plan", *arguments.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return plan


def gpus_in(output):
    return [instance["gpus"] for instance in json.loads(output)["instances"]]


def test_json_is_alone_on_stdout(plan):
    status, out, err = plan("--json --num-gpus 8 --prefill-tp 4 --decode-dp 4 --model nobody/nothing")
    fields = [
        [each[key] for key in ("name", "role", "node", "gpus", "tp", "dp")] for each in json.loads(out)["instances"]
    ]
    assert fields == [
        ["prefill-0", "prefill", "host", [0, 1, 2, 3], 4, 1],
        ["decode-0", "decode", "host", [4, 5, 6, 7], 1, 4],
    ]
    assert status == 0
    assert "Cannot fetch nobody/nothing" in err


def test_the_table(plan):
    assert plan("--gpus 4-7 --prefill-tp 3")[1].splitlines()[1].split()[:4] == ["prefill-0", "prefill", "host", "4-6"]
    assert plan("")[1].splitlines()[2].split()[:4] == ["decode-0", "decode", "host", "2,3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--decode-tp 0", "--decode-tp: should be greater than or equal to 1"),
        ("--gpus 1,1", "--gpus: GPU 1 is repeated"),
        ("--num-gpus 1", "2 needed, 1 available"),
        ("--device cuda", "there is none"),
        ("--model /no/[bold]such", "no folder /no/[bold]such"),
        ("--model a@b", "neither a folder nor a hub name"),
        ("missing.yaml", "Cannot read missing.yaml"),
        ("--engine native --vllm-arg --enable-dbo", "takes no vllm_args (--enable-dbo)"),
        ("--engine vllm --prefill-tp 2 --decode-tp 3", "one TP size to divide the other"),
        ("--engine vllm --prefill-block-size 32 --decode-block-size 16", "multiple of prefill's"),
        ("--engine vllm --num-gpus 1 --share-gpus --decode-tp 2", "two ranks of decode-0 on one GPU"),
        ("--engine vllm --prefill-dp 2", "--prefill-dp needs the built-in engine"),
        ("--prefill-instances 1000000000", "at most"),
    ],
)
def test_refusals_exit_with_2(plan, arguments, message):
    status, out, err = plan(arguments)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(("count", "arguments"), [(8, ""), (8, "--num-gpus 2"), (0, ""), (0, "--num-gpus 8")])
def test_plans_stay_inside_the_mask(plan, host, monkeypatch, count, arguments):
    host(count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,4,5")
    assert gpus_in(plan(f"--json {arguments}")[1]) == [[6], [4]]


def test_an_empty_mask_means_the_cpu(plan, host, monkeypatch):
    host(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, out, err = plan("--json")
    assert gpus_in(out) == [[], []]
    assert "hides every GPU" in err


def test_planning_imports_nothing_slow():
    script = "import sys, launcher.cli as cli; cli.new_app(cli.COMMANDS)(['plan'], standalone_mode=False)"
    script += "; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "transformers", "huggingface_hub"}.intersection(modules)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": "1,2"}, "names GPU 2, which is not available"),
        ({"num_gpus": 3}, "2 are available"),
        ({"inventory": "nodes.yaml"}, "--inventory is for"),
        ({"model": None}, "No model"),
        ({"model": "nobody/nothing"}, "Cannot fetch"),
        ({}, "CPU-only build"),
    ],
)
def test_a_launch_trusts_nothing(host, monkeypatch, tmp_path, options, message):
    host(2)
    monkeypatch.setattr(native_planner, "_torch_has_cuda", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps(SMOL))
    with pytest.raises(Refused, match=message):
        resolve(load_config(None, {"model": str(tmp_path)} | options), trust_hardware=False)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SMOL, {"prefill": {"tp": 2}}, "9 attention heads and 3 KV heads. TP can be 1, 3, 9"),
        (FOREIGN, {"decode": {"tp": 3}}, "TP can be 1, 2, 4, 8"),
        (FOREIGN, {"engine": "native"}, "its architecture is Llava"),
        (SMOL, {"expert_parallel": True}, "is dense"),
        (MIXTRAL, {"expert_parallel": True, "decode": {"dp": 9}}, "at most 8"),
        (MIXTRAL, {}, r"does not fit: GPU 0 needs .* 87.0 GiB weights"),
        (LLAMA_8B, {"device": "cpu"}, "32.0 GiB of memory available"),
        (SMOL, {"max_model_len": 9000}, "8192 positions"),
        (SMOL, {"max_model_len": 8192, "decode": {"kv_cache_memory": "10M"}}, "--decode-kv-cache-memory 181MiB"),
        (SMOL, {"kv_cache_memory": 10}, "holds 0 tokens"),
        (LLAMA_8B, {"max_model_len": 131072, "gpu_memory_utilization": 0.3}, "16.0 GiB KV"),
        (SMOL | {"num_key_value_heads": -3}, {}, "not positive"),
    ],
)
def test_what_the_model_rules_out(resolved, host, model, options, message):
    host(16)
    with pytest.raises(Refused, match=message):
        resolved(model, **options)


@pytest.mark.parametrize(
    ("model", "billions"), [(SMOL, 0.1345), (LLAMA_8B, 8.03), (MIXTRAL, 46.7), (DEEPSEEK_LITE, 15.7)]
)
def test_parameter_counts_match_the_published_ones(model, billions):
    settings = EngineSettings("cpu", "float32", "float32", 2048, 16, 1, 1, None)
    assert weight_bytes(parse_config(model), settings) / 4 == pytest.approx(billions * 1e9, rel=0.002)


def test_what_an_older_gpu_cannot_run_is_refused_in_the_plan(resolved, host):
    host(2, capability=(8, 0))
    with pytest.raises(Refused, match=r"fp8 needs compute capability 8\.9, and prefill-0's GPU 0 has 8\.0"):
        resolved(LLAMA_8B, kv_cache_dtype="fp8")
    with pytest.raises(Refused, match="prefill-0's GPU 0 has"):  # it would send fp8
        resolved(LLAMA_8B, decode={"kv_cache_dtype": "fp8"})
    assert resolved(LLAMA_8B).engine == "native"
    host(2, capability=(7, 5))
    with pytest.raises(Refused, match=r"Heads of 128 need compute capability 8\.0"):
        resolved(LLAMA_8B)
    assert resolved(SMOL).engine == "native"


def test_the_scales_of_fp8_kv_count_against_its_memory(resolved):
    tiny = SMOL | {"num_hidden_layers": 3, "num_key_value_heads": 3, "head_dim": 8}
    values_bytes = 2048 * 3 * 3 * 2 * 8
    with pytest.raises(Refused, match="holds 1360 tokens"):
        resolved(tiny, kv_cache_dtype="fp8", kv_cache_memory=values_bytes, max_model_len=2048)


def test_vllm_takes_over_and_says_why(resolved):
    chosen = resolved(FOREIGN)
    assert (chosen.engine, chosen.spec) == ("vllm", None)
    assert "--kv-connector Other" in resolved(SMOL, kv_connector="Other").engine_reason
    with pytest.raises(Refused, match=r"architecture is Llava.*vLLM is not installed"):
        resolved(FOREIGN, trust=False, vllm_command="no-such-vllm")
    assert resolved(FOREIGN, trust=False, vllm_command=f"{sys.executable} -m vllm").engine == "vllm"


def test_defaults_follow_the_device(resolved, host):
    def defaults():
        chosen = resolved(SMOL)
        s = chosen.engine_settings(chosen.plan.instances[0], 0)
        return s.device, s.kv_cache_dtype, s.max_num_seqs, s.max_num_batched_tokens, s.kv_cache_bytes, s.max_model_len

    assert defaults() == ("cpu", "float32", 64, 512, GIB, 8192)
    host(2)
    assert defaults() == ("cuda", "bfloat16", 1024, 16384, None, 8192)


def test_the_motivating_shape(resolved, host):
    host(8)
    options = {"prefill": {"tp": 4}, "decode": {"dp": 4}, "block_size": 256, "kv_cache_dtype": "fp8_e4m3"}
    chosen = resolved(DEEPSEEK_LITE, expert_parallel=True, **options)
    settings = [chosen.engine_settings(instance, 3) for instance in chosen.plan.instances]
    assert [(s.tp, s.dp, s.expert_parallel, s.kv_cache_dtype) for s in settings] == [
        (4, 1, False, "fp8"),
        (1, 4, True, "fp8"),
    ]


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(resolved):
    chosen = resolved(QWEN)
    assert chosen.max_model_len == GIB // (28 * 8 * 2 * 128 * 4) // 16 * 16
    assert "not the model's 40960" in chosen.notes[-1]


def test_an_8b_model_shares_one_h100(resolved, host):
    host(1)
    sizes = {"prefill": {"kv_cache_memory": "10GiB"}, "decode": {"kv_cache_memory": "26GiB"}}
    prefill, decode = (i.ranks[0].memory_fraction for i in resolved(LLAMA_8B, share_gpus=True, **sizes).plan.instances)
    assert prefill < decode
    assert prefill + decode == pytest.approx(0.9)


@pytest.mark.parametrize("memory", [15 * GIB, 22 * GIB, H100])
def test_a_small_model_fits_a_fifth_of_a_gpu(resolved, host, memory):
    host(2, memory)
    assert resolved(QWEN, gpu_memory_utilization=0.2).max_model_len >= 1024


def test_more_instances_beside_the_running_ones(resolved, host):
    host(4)
    chosen = resolved(SMOL)
    more = chosen.plan_more(chosen.plan.instances, decode=2)
    assert [(instance.name, instance.gpus) for instance in more.instances] == [("decode-1", (2,)), ("decode-2", (3,))]
    with pytest.raises(Refused, match="3 needed, 2 available"):
        chosen.plan_more(chosen.plan.instances, prefill=3)


def test_a_checkpoint_needs_a_sound_config_and_all_its_safetensors(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(Refused, match="not valid JSON"):
        read_config(str(tmp_path))
    assert download(str(tmp_path), weights=False) == tmp_path
    with pytest.raises(Refused, match=r"lacks \*.safetensors"):
        download(str(tmp_path), weights=True)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "shard-2.safetensors"}}')
    with pytest.raises(Refused, match="lacks shard-2"):
        download(str(tmp_path), weights=True)


def test_a_cached_model_needs_no_network_but_half_of_one_does(tmp_path):
    repository = tmp_path / "cache/models--org--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    for path, content in {repository / "refs/main": snapshot.name, snapshot / "config.json": json.dumps(SMOL)}.items():
        path.parent.mkdir(parents=True)
        path.write_text(content)
    assert read_config("org/tiny") == SMOL
    for name, weights in (("tokenizer.json", False), ("model.safetensors", True)):
        with pytest.raises(ModelUnavailable):
            download("org/tiny", weights=weights)
        (snapshot / name).touch()
        assert download("org/tiny", weights=weights) == snapshot


def test_a_float16_checkpoint_keeps_its_dtype_on_a_gpu_unless_it_would_overflow(host, resolved):
    host(2)
    assert resolved(SMOL | {"dtype": "float16"}).dtype == "float16"
    assert resolved(shape("Gemma3", 1152, 6912, 26, 4, 1, 262144, 32768, dtype="float16")).dtype == "bfloat16"
