import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.deployment import DeploymentConfig, RoleConfig, config_to_yaml, load_config
from launcher.config.parsing import parse_size, write_size
from launcher.planning.hardware import read_inventory
from tests.fake_server import disagg  # noqa: F401
from topology.errors import Refused
from topology.inventory import GIB

ROOT = Path(__file__).parents[3]
seeded = settings(derandomize=True, deadline=None)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)

    def write(content, name="config.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        "max_model_len: 512\ndtype: bfloat16\nprefill:\n  tp: 2\n  gpus: 0-1\n",
        "\ufeffmax-model-len: '512'\r\ndtype: BF16\r\nPrefill:\r\n  TP: 2\r\n  gpus: [0, 1]\r\ndecode:\r\n",
        "maxModelLen: 0512\ndtype: bf16\nprefill: {<<: {tp: 2}, gpus: '0, 1'}\nmodel: null\n".encode("utf-16"),
    ],
)
def test_spellings_mean_the_same(write, content):
    expected = {"max_model_len": 512, "dtype": "bfloat16", "prefill": {"tp": 2, "gpus": [0, 1]}}
    assert load_config(write(content), {}) == load_config(None, expected)


def test_media_domains_are_normalized(write):
    config = load_config(write("allowed_media_domains: [CDN.Example.com., cdn.example.com, '[::1]', 10.0.0.1]"), {})
    assert config.allowed_media_domains == ["cdn.example.com", "::1", "10.0.0.1"]


def test_text_stays_text(write):
    config = load_config(write("served_model_name: 1.10\napi_key: 007\nenv: {ZCOPY: on, lower-case: 010, UNSET: }"), {})
    assert (config.served_model_name, config.api_key) == ("1.10", ["007"])
    assert config.env == {"ZCOPY": "on", "lower-case": "010"}


@pytest.mark.parametrize("content", ["", " \r\n", "# nothing\n", "\ufeff", "---\n", "null", "{}", "model:\ndecode:"])
def test_a_file_that_sets_nothing_is_refused(write, disagg, content):  # noqa: F811
    path = write(content)
    with_model = [[name, path, "--model", "org/model"] for name in ("plan", "launch", "apply", "bench", "accuracy")]
    for arguments in (*with_model, ["down", path, "--port", 1], ["plan", "--inventory", path]):
        result = disagg(*arguments)
        assert result.status == 2 and "config.yaml is empty" in result.err, arguments


def test_a_config_in_a_pipe_is_read_once(disagg):  # noqa: F811
    read_end, write_end = os.pipe()
    os.write(write_end, b"num_gpus: 3\ndecode: {instances: 2}")
    os.close(write_end)
    with os.fdopen(read_end):
        plan = disagg("accuracy", f"/dev/fd/{read_end}", "--dry-run", "--json").json
    assert len(plan["instances"]) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("modle: x", "unknown key 'modle'; did you mean 'model'"),
        ("prefill: {instnces: 2}", "prefill: unknown key 'instnces'; did you mean 'instances'"),
        ("prefill_tp: 2", "did you mean 'tp' under 'prefill:'"),
        ("decode: {dtype: half}", "'dtype' at the top level"),
        ("port: 1\nmodel: a\nport: 2", "'port' is set twice, on lines 1 and 3"),
        ("max_model_len: 1\nmax-model-len: 2", "set twice"),
        ("prefill: {tp: 0}", "prefill.tp: should be greater than or equal to 1"),
        ("prefill: {tp: true}", "prefill.tp: should be a valid integer"),
        ("allowed_media_domains: https://a.example", "allowed_media_domains: 'https://a.example' is not a host name"),
        ("allowed_media_domains: ['*.example']", "is not a host name"),
        ("prefill: 2", "prefill: should hold `key: value` lines"),
        ("decode: {pp: 2}", "Only prefill"),
        ("decode: {instances: 0}", "at least 1"),
        ("gpus: 0,1,0-2", "GPU 0,1 is repeated"),
        ("gpus: 3-1", "backwards"),
        ("kv_cache_memory: 1,5GiB", "not a size"),
        ("gpu_memory_utilization: 90", "less than or equal to 1"),
        ("gpu_memory_utilization: nan", "gpu_memory_utilization"),
        ("vllm_command: a 'b", "No closing quotation"),
        ("- model", "not a list"),
        ("prefill:\n\ttp: 2", "line 2: not valid YAML.* Line 2 has a tab"),
        ("# a\tb\nmodel:\N{NO-BREAK SPACE}a\nport: 1", "Line 2 has a no-break space"),
        ("model: !!python/name:os.system", "not valid YAML"),
        (b"model: caf\xe9\n", "UTF-8"),
    ],
)
def test_mistakes_are_named(write, content, message):
    with pytest.raises(Refused, match=message):
        load_config(write(content), {})


def test_sections_override_the_top_level_and_flags_override_both(write):
    path = write(
        "max_num_seqs: 8\nenforce_eager: true\nenv: {A: 1, B: 1}\nvllm_args: --seed 1\n"
        "decode: {tp: 2, max_num_seqs: 16, enforce_eager: false, env: {B: 2}, vllm_args: [--x]}"
    )
    prefill, decode = map(load_config(path, {}).role, ("prefill", "decode"))
    assert (prefill.max_num_seqs, prefill.enforce_eager) == (8, True)
    assert (decode.max_num_seqs, decode.enforce_eager, decode.env) == (16, False, {"A": "1", "B": "2"})
    decode = load_config(path, {"max_num_seqs": "4", "vllm_args": ["--y"], "decode": {"dp": "3"}}).role("decode")
    assert (decode.max_num_seqs, decode.tp, decode.dp) == (4, 2, 3)
    assert decode.vllm_args == ["--seed", "1", "--y", "--x"]


def test_the_api_key_comes_from_the_environment_and_is_never_shown(write, monkeypatch):
    monkeypatch.setenv("DISAGG_API_KEY", "from-env")
    config = load_config(write("api_key: from-file"), {})
    assert config.api_key == ["from-env"]
    assert "from-env" not in repr(config)
    assert load_config(None, {"api_key": "from-flag"}).api_key == ["from-flag"]


@pytest.mark.parametrize("path", sorted(set(ROOT.glob("examples/*.yaml")) - {ROOT / "examples/inventory.yaml"}))
def test_examples_survive_being_written_back(write, path):
    config = load_config(path, {"gpus": "0-3,GPU-a1", "served_model_name": "null"})
    assert load_config(write(config_to_yaml(config)), {}) == config


def test_every_option_is_in_the_reference():
    reference = (ROOT / "docs/configuration.md").read_text()
    assert [
        name for name in DeploymentConfig.model_fields | RoleConfig.model_fields if f"`{name}`" not in reference
    ] == []


@pytest.mark.parametrize(
    ("text", "size"), [("10GiB", 10 * GIB), ("512M", GIB // 2), ("1.5 gb", 3 * GIB // 2), (77, 77)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@seeded
@given(st.integers(1, 5000), st.integers(0, 45))
def test_sizes_survive_being_written(number, shift):
    assert parse_size(write_size(number << shift)) == number << shift


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("019-,.GiB'a ", max_size=5)
keys = st.sampled_from(sorted(DeploymentConfig.model_fields | RoleConfig.model_fields))
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(keys, scalars, max_size=2)


@settings(seeded, max_examples=300)
@given(keys, values)
def test_any_value_is_accepted_or_refused_by_name(key, value):
    try:
        config = load_config(None, {key: value})
    except Refused as refusal:
        assert str(refusal).startswith(("--", "options", "Only"))
    else:
        assert config.role("decode").tp >= 1


def test_inventory_files(write):
    whole, bridged = read_inventory(ROOT / "examples/inventory.yaml").nodes
    assert [(gpu.id, gpu.memory_total, gpu.island) for gpu in whole.gpus] == [(n, 80 * GIB, 0) for n in range(8)]
    assert [gpu.island for gpu in bridged.gpus] == [0, 0, 1, 1, 2, 2]
    assert [gpu.id for gpu in bridged.gpus if gpu.is_busy(0.9)] == [3]
    (node,) = read_inventory(write('{\n\t"nodes": [{"name": 1, "gpus": [4, "GPU-a"]}]}', "nodes.json")).nodes
    assert (node.name, [gpu.id for gpu in node.gpus]) == ("1", [4, "GPU-a"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("nodes: 3", "nodes: should be a valid"),
        ("nodes: [{name: a}, {name: a}]", "two nodes are named 'a'"),
        ("nodes: [{name: a, gpus: [0-1, 1]}]", "GPU 1 is repeated in 'gpus'"),
        ("nodes: [{name: a, gpus: 2, islands: [0-2]}]", "GPU 2, which is not in 'gpus'"),
        ("nodes: [{name: a, gpus: 99999999999}]", "nodes.0.gpus"),
        ("nodes: [{name: a, gpu_mem: 1G}]", "did you mean 'gpu_memory'"),
    ],
)
def test_inventory_mistakes_are_named(write, content, message):
    with pytest.raises(Refused, match=message):
        read_inventory(write(content))
