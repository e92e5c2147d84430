"""--hf-overrides, --rope-scaling and --chat-template, from the config to both engines and the router."""

# ruff: noqa: F811  (the fixtures are imported)

import json

import pytest
import requests

from disagg.router.apis.text.tokenizer import ModelTokenizer
from launcher.config.deployment import config_to_yaml, load_config
from launcher.supervisor.target import Target
from launcher.vllm.command import preview_commands
from tests.deployments import deploy
from tests.launcher.planning.test_plan import LLAMA_8B, QWEN, SMOL, host, plan, resolved  # noqa: F401
from tests.launcher.planning.test_plan_checkpoint import load, planned
from tests.launcher.planning.test_plan_memory import GEMMA3_27B, QWEN35_9B, vllm_value
from topology.errors import Refused

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
OLD_STYLE = QWEN | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 2}}
NEW_STYLE = QWEN | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
NESTED = {"architectures": QWEN35_9B["architectures"], "text_config": QWEN35_9B | {"max_position_embeddings": 32768}}
TEMPLATE = "{% for each in messages %}é {{ each.content }}\n{% endfor %}{% generation %}>{% endgeneration %} "


@pytest.mark.parametrize("model", [OLD_STYLE, NEW_STYLE])
@pytest.mark.parametrize(
    "options",
    [
        {"rope_scaling": json.dumps(YARN)},
        {"rope_scaling": json.dumps(YARN).replace("rope_type", "type")},
        {"hf_overrides": {"rope_scaling": YARN}},
        {"hf_overrides": json.dumps({"rope_parameters": YARN})},
    ],
)
def test_every_way_to_scale_rope_keeps_its_theta_on_both_engines(resolved, model, options):
    chosen = resolved(model, gpu_memory="80GiB", **options)
    rope = chosen.spec.rope
    assert (chosen.engine, chosen.max_model_len) == ("native", 131072)
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("yarn", 4, 1e6)
    passed_on = vllm_value(resolved(model, gpu_memory="80GiB", engine="vllm", **options), "--hf-overrides")
    [scaling] = json.loads(passed_on).values()
    assert scaling.items() >= (YARN | {"rope_theta": 1e6}).items()


def test_a_nested_config_is_merged(resolved):
    chosen = resolved(NESTED, gpu_memory="80GiB", rope_scaling=YARN, hf_overrides={"text_config": {"vocab_size": 64}})
    assert (chosen.spec.vocab_size, chosen.spec.num_layers, chosen.max_model_len) == (64, 32, 131072)
    outside = resolved(GEMMA3_27B, gpu_memory="80GiB", hf_overrides={"num_hidden_layers": 2})
    assert any('write {"text_config": {"num_hidden_layers": 2}}' in note for note in outside.notes)


def test_yaml_keeps_the_types_within_overrides(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("hf-overrides:\n  a: {b: 1e-5, c: [2, False]}\n  d: '3'\n  e: null\n  f: Text\nenv: {G: 010}\n")
    config = load_config(path, {})
    assert config.hf_overrides == {"a": {"b": 1e-5, "c": [2, False]}, "d": "3", "e": None, "f": "Text"}
    path.write_text(config_to_yaml(config))
    assert load_config(path, {}) == config and config.env == {"G": "010"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": "{'a': 1}"}, "--hf-overrides: not valid JSON"),
        ({"rope_scaling": '{"factor": NaN}'}, "--rope-scaling: not valid JSON"),
        ({"rope_scaling": {"factor": 4}}, "a factor but no rope_type"),
        ({"hf_overrides": "[1]"}, "should be a JSON object"),
        ({"hf_overrides": {"hidden_size": "wide"}, "engine": "native"}, "wrong kind"),
        ({"hf_overrides": {"architectures": 3}, "engine": "native"}, "architectures"),
        ({"hf_overrides": {"text_config": 3}, "engine": "native"}, "wrong kind"),
        ({"rope_scaling": YARN, "vllm_args": "--hf-overrides {}"}, "Keep only one"),
        ({"chat_template": "missing.jinja"}, "Cannot read --chat-template /.*missing.jinja"),
        ({"chat_template": "{% for each in messages %}"}, "line 1: not valid Jinja"),
        ({"chat_template": "{{ messages | nonsense }}"}, "No filter named 'nonsense'"),
    ],
)
def test_a_bad_value_is_named(resolved, options, message):
    with pytest.raises(Refused, match=message):
        resolved(SMOL, **options)


def test_any_override_makes_another_fingerprint(tiny):
    folder = tiny("llama")
    changes = [None, {"eos_token_id": 5}, {"rms_norm_eps": 0.1}, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    fingerprints = [load(planned(folder, hf_overrides=each), folder) for each in changes]
    assert len(set(fingerprints)) == 4 and fingerprints[3] == fingerprints[4]


def test_a_template_is_read_once_and_apply_sees_that_its_file_has_changed(resolved, tmp_path):
    path = tmp_path / "mine.txt"
    path.write_bytes(b"\xef\xbb\xbf" + TEMPLATE.replace("\n", "\r\n").encode())
    target = Target.at_launch(resolved(SMOL, chat_template=str(path)))
    for_vllm = resolved(SMOL, chat_template=str(path), engine="vllm")
    assert target.with_options({}, target.resolved.inventory, 2).version == target.version

    path.write_text("{{ messages }}")
    assert target.resolved.chat_template == resolved(SMOL, chat_template=TEMPLATE).chat_template == TEMPLATE
    assert f"--chat-template={TEMPLATE}" in preview_commands(for_vllm)["decode-0"].words
    changed = target.with_options({}, target.resolved.inventory, 2)
    assert changed.version == 2 and [each.name for each in changed.changes_from(target)] == ["chat template file"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no Jinja"), (TEMPLATE.encode("utf-16"), "not UTF-8"), (b'{"chat_template": "{{ 1 }}"}', "is JSON")],
)
def test_a_file_that_is_no_template_is_refused(resolved, tmp_path, content, message):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(Refused, match=message):
        resolved(SMOL, chat_template=str(tmp_path / "mine.txt"))


def test_the_router_renders_the_given_template(tiny):
    tokenizer = ModelTokenizer(tiny("llama"), 256, False, TEMPLATE)
    assert tokenizer.chat_template.render([{"role": "user", "content": "hi"}], True, False, {}, []) == "é hi\n> "


def test_the_same_options_in_vllm_args_still_go_to_vllm_as_they_are(resolved):
    words = ["--chat-template", "in-its-container.jinja", "--hf-overrides", '{"rope_theta": 1}']
    assert preview_commands(resolved(SMOL, vllm_args=words))["decode-0"].words.count("--chat-template") == 1


def test_a_pair_of_vllms_stores_recurrent_state_as_nixl_needs_it(resolved):
    options = dict(engine="vllm", gpu_memory="80GiB")
    commands = preview_commands(resolved(QWEN35_9B, prefill={"tp": 4}, decode={"tp": 2}, **options))
    assert [each.env["VLLM_SSM_CONV_STATE_LAYOUT"] for each in commands.values()] == ["DS", "DS"]
    for changes, message in (
        (dict(env={"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}), "Leave it out of env"),
        (dict(kv_connector="NixlPushConnector", prefill={"pp": 2}), "from pipeline stages"),
    ):
        with pytest.raises(Refused, match=message):
            resolved(QWEN35_9B, **options, **changes)
        assert resolved(LLAMA_8B, **options, **changes).engine == "vllm"


@pytest.mark.slow
def test_a_deployment_serves_its_overrides_and_rolls_out_a_changed_template(tiny, tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text("first {{ messages[0].content }}")
    flags = ["--device", "cpu", "--chat-template", path, "--hf-overrides", '{"max_position_embeddings": 96}']
    with deploy(tiny("llama"), *flags) as deployment:

        def prompt():
            body = {"messages": [{"role": "user", "content": "hi"}]}
            reply = requests.post(f"{deployment.url}/tokenize", json=body, timeout=30).json()
            assert reply["max_model_len"] == 96
            body = {"tokens": reply["tokens"]}
            return requests.post(f"{deployment.url}/detokenize", json=body, timeout=30).json()["prompt"]

        path.write_text("second {{ messages[0].content }}")
        assert prompt() == "first hi"
        applied = deployment.disagg("apply")
        assert applied.returncode == 0 and "chat template file" in applied.stdout
        assert prompt() == "second hi"
