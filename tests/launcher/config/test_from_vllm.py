"""Command lines and config files that were written for `vllm serve`."""

import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli import launch, main
from launcher.cli.command_line import rewrite
from launcher.config.deployment import load_config
from launcher.planning import resolve
from launcher.vllm.command import preview_commands
from topology.errors import Refused


@pytest.fixture
def parse(monkeypatch, capsys, tmp_path):
    """The config that `disagg plan` gets from a command line, or else its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    configs = []
    monkeypatch.setattr(launch, "dry_run", configs.append)
    monkeypatch.setattr(launch, "print_plan", lambda *_, **__: None)

    def parse(line):
        monkeypatch.setattr(sys, "argv", ["disagg", "plan", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return configs.pop() if stop.value.code == 0 else f"{stop.value.code} {capsys.readouterr().err}"

    return parse


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("org/model --tensor-parallel-size 2", "--model org/model --prefill-tp 2 --decode-tp 2"),
        ("--prefill-tp 4 -tp=2 org/model", "--model org/model --prefill-tp 4 --decode-tp 2"),
        ("-dp 4 -ep -pp 2", "--decode-dp 4 --expert-parallel --prefill-pp 2"),
        ("--max_model_len 32k --max-num-batched-tokens=8K", "--max-model-len 32000 --max-num-batched-tokens 8192"),
        ("--no-enable-prefix-caching --kv-cache-memory-bytes 1024", "--no-prefix-caching --kv-cache-memory 1K"),
        ("--enable-chunked-prefill --enable-auto-tool-choice --max-model-len -1 --no-enable-log-requests", ""),
        ("--port 1 -- --seed 1 --x='a b' --port", "--port 1 --vllm-arg --seed --vllm-arg 1 --vllm-arg='--x=a b' "
         "--vllm-arg --port"),
    ],
)  # fmt: skip
def test_vllms_flags_mean_ours(parse, theirs, ours):
    assert parse(theirs) == parse(ours)
    assert not isinstance(parse(ours), str)


def test_a_file_is_a_config_and_anything_else_a_model(parse, tmp_path):
    (tmp_path / "settings").write_text("port: 1\nmodel: a")
    (tmp_path / "weights.yaml").mkdir()
    for line in ("settings", "-- settings", "--config settings"):
        assert (parse(line).model, parse(line).port) == ("a", 1)
    assert (parse("weights.yaml settings").model, parse("gpt2").model) == ("weights.yaml", "gpt2")
    assert parse("missing.YML").startswith("2 error: Cannot read missing.YML")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--enable-lora", "put it after `--`"),
        ("-q awq", "A quantized checkpoint needs no option"),
        ("--no-enable-chunked-prefill", "put it after `--`"),
        ("--speculative-config.method ngram", "is vLLM's option"),
        ("--disable-custom-all-reduce", "DISAGG_CUSTOM_ALL_REDUCE=0"),
        ("--hf-token hush", "set HF_TOKEN"),
        ("--tensor-paralel-size 2", "Did you mean --tensor-parallel-size?"),
        ("-tp", "--tensor-parallel-size needs a value"),
        ("org/model --served-model-name a b", "'b' would be a second model"),
        ("--vllm-arg '--hf-token hush'", "--hf-token and what follows it are one word"),
    ],
)
def test_other_flags_say_what_to_do(parse, line, message):
    error = parse(line)
    assert error.startswith("2 error: ") and message in error and "hush" not in error


def test_vllms_config_file(parse, tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: a\ntensor-parallel-size: 2\nDecode: {TP: 4}\nmax-model-len: 8K\nenable-prefix-caching: false\n"
        "enable-chunked-prefill: true\nload-format: safetensors\n"
    )
    ours = "a --prefill-tp 2 --decode-tp 4 --max-model-len 8192 --no-prefix-caching --load-format auto"
    assert load_config(path, {}) == parse(ours)
    assert parse("vllm.yaml --max-model-len auto").max_model_len is None
    for content, message in {
        "seed: 1": "under 'vllm_args'",
        "enable-chunked-prefill: false": "under 'vllm_args'",
        "prefix_caching: true\nenable_prefix_caching: true": "set twice",
        "tensor_parallel_size: 2\nprefill: 3": "prefill: should hold",
    }.items():
        path.write_text(content)
        with pytest.raises(Refused, match=message):
            load_config(path, {})


@given(st.lists(st.text(max_size=6), max_size=4))
def test_words_after_the_dashes_reach_vllm_unchanged(words):
    rewritten = rewrite(["--", "--flag", *words], {"--vllm-arg": True})
    assert [word.removeprefix("--vllm-arg=") for word in rewritten[:-1]] == ["--flag", *words]


def test_parsers_and_the_gap_target_follow_the_engine():
    def planned(**options):
        return resolve(load_config(None, {"num_gpus": 2, **options}), trust_hardware=True)

    def gap_ms(**options):
        chosen = planned(**options)
        return chosen.engine_settings(chosen.plan.instances[0], 0).target_gap_ms

    vllm = planned(engine="vllm", tool_call_parser="novel", reasoning_parser="other", revision="v2")
    for command in preview_commands(vllm).values():
        assert "--revision v2 --tool-call-parser novel --reasoning-parser other" in shlex.join(command.words)
        assert "--enable-auto-tool-choice" in command.words
    with pytest.raises(Refused, match=r"no --tool-call-parser 'novel'. Choose from .*hermes"):
        planned(tool_call_parser="novel")
    with pytest.raises(Refused, match="--target-gap-ms needs the built-in engine"):
        planned(engine="vllm", decode={"target_gap_ms": 30})
    with pytest.raises(Refused, match="--local-prefill-backlog needs the built-in engine"):
        planned(engine="vllm", local_prefill_backlog=4096)
    assert [gap_ms(), gap_ms(device="cpu"), gap_ms(target_gap_ms=0), gap_ms(target_gap_ms=9)] == [25, None, None, 9]
