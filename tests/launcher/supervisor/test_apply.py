"""Changes to one deployment while clients stream from it. The tests share it, and each leaves it serving."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import requests

from tests.deployments import command, deploy, disagg, environment, eventually, survivors
from tests.local_stack import events
from tests.rank_gate import RankGate
from tests.tiny_models import make_checkpoint, reference_logprobs
from tests.trainer import ADMIN_KEY, Trainer, tensors_of
from tests.weight_edits import edit_tensor

API_KEY = "the-key-of-the-api"
HEADERS = {"Authorization": f"Bearer {API_KEY}"}
ROLLOUT = {"prompt": list(range(2, 50)), "max_tokens": 8, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
NEW_TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def deployment(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("apply")
    options = ["--device", "cpu", "--kv-cache-memory", "16MiB", "--served-model-name", "m", "--drain-timeout", 0.2]
    gate = RankGate(folder)
    env = gate.env | {"DISAGG_API_KEY": API_KEY, "DISAGG_ADMIN_KEY": ADMIN_KEY}
    with (
        (folder / "terminal").open("w") as terminal,
        deploy("--model", tiny("llama"), *options, env=env, stderr=terminal) as running,
    ):
        running.folder = folder
        running.gate = gate
        running.weights = [tiny("llama"), make_checkpoint("llama", folder / "v2", seed=1)]
        (folder / "v2/chat_template.jinja").write_text(NEW_TEMPLATE)
        running.config = folder / "config.yaml"
        running.config.write_text(f"port: {running.port}\n")
        yield running
        check_the_terminal_shows_each_request_and_nothing_holds_the_key(running)


def check_the_terminal_shows_each_request_and_nothing_holds_the_key(deployment):
    logs = Path(view(deployment)["logs"])
    body = {"prompt": "a", "max_tokens": 2}
    requests.post(f"{deployment.url}/v1/completions", json=body, headers=HEADERS | {"X-Request-Id": "last"}, timeout=60)
    assert disagg("down", deployment.config).returncode == 0
    terminal = (deployment.folder / "terminal").read_text()
    assert any(line.startswith("router | ") and "request last" in line for line in terminal.splitlines())
    assert "request last" in disagg("logs", "router", deployment.config).stdout
    assert not any(API_KEY in text for text in (terminal, *(path.read_text() for path in logs.iterdir())))


def view(deployment):
    return json.loads(disagg("status", deployment.config, "--json").stdout)


def served_weights(deployment):
    return Path(view(deployment)["weights"])


def router_status(deployment):
    return requests.get(f"{deployment.url}/status", headers=HEADERS, timeout=30).json()


def instances(deployment, *fields):
    return {row["name"]: [row[field] for field in fields] for row in router_status(deployment)["instances"]}


def stream(deployment, text, max_tokens):
    """A chat's text, the length of its prompt, and the tokens of its answer."""
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "return_token_ids": True}
    url = f"{deployment.url}/v1/chat/completions"
    with requests.post(url, json=body, headers=HEADERS, stream=True, timeout=300) as reply:
        assert reply.ok, reply.text
        *chunks, last = events(reply)
    assert "error" not in last, last
    tokens = tuple(token for chunk in chunks for token in chunk["choices"][0].get("token_ids") or ())
    assert len(tokens) == max_tokens
    return text, last["usage"]["prompt_tokens"], tokens


@cache
def is_answer_of(weights, text, prompt_tokens, tokens):
    """Whether transformers, with these weights and their own chat template, would choose every token."""
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": text}]
    prompt = AutoTokenizer.from_pretrained(weights).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    logprobs = reference_logprobs(weights, prompt, list(tokens))
    shortfall = logprobs.max(-1).values - logprobs[range(len(tokens)), list(tokens)]
    return len(prompt) == prompt_tokens and bool(shortfall.max() < 1e-3)


@contextmanager
def load(deployment, *versions):
    """No request may fail. Each answer must be wholly that of one of these weights, and each must give some."""
    stop = threading.Event()

    def client(text, max_tokens, pause):
        answers = {stream(deployment, text, max_tokens)}
        while not stop.wait(pause):
            answers.add(stream(deployment, text, max_tokens))
        return answers | {stream(deployment, text, 8)}

    before_the_change = stream(deployment, "a long answer", 8)
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, "a long answer", 600, 0), threads.submit(client, "a short one " * 9, 8, 0.1)]
        try:
            yield
        finally:
            stop.set()
    answers = {before_the_change}.union(*(each.result() for each in clients))
    matches = [{each for each in versions if is_answer_of(each, *answer)} for answer in answers]
    assert all(matches) and set().union(*matches) == set(versions)


def test_a_dry_run_or_a_refusal_changes_nothing(deployment):
    before, changes = instances(deployment, "pids"), view(deployment)["changes"]
    plan = json.loads(disagg("apply", deployment.config, "--decode-tp", 2, "--dry-run", "--json").stdout)
    assert [(each["name"], each["old"], each["new"]) for each in plan["options"]] == [("decode.tp", 1, 2)]
    assert plan["state"] == "planned" and [step["stop"] for step in plan["steps"]] == [[], ["decode-0"]]
    for words in (["apply", "--host", "::1"], ["restart", "decode-7"]):
        refused = deployment.disagg(*words)
        assert refused.returncode == 2 and words[1] in refused.stderr
    assert instances(deployment, "pids") == before and view(deployment)["changes"] == changes


def test_new_sizes_then_new_weights_and_then_a_new_role(deployment):
    """Each change starts from what the one before has left, which spares the instances several restarts."""
    old = served_weights(deployment)
    [new] = set(deployment.weights) - {old}
    change_the_block_size_and_the_tp_size_from_two_commands_at_once(deployment, old)
    change_to_weights_with_their_own_template_and_context(deployment, old, new)
    change_a_role_in_place_though_the_caches_differ(deployment, new)


def change_the_block_size_and_the_tp_size_from_two_commands_at_once(deployment, weights):
    before = instances(deployment, "pids")
    old_ranks = [each for each in deployment.processes() if [[each.pid]] == before["decode-0"]]
    with load(deployment, weights), ThreadPoolExecutor() as threads:
        with deployment.gate.closed():  # so that the first change lasts until the second has had to wait
            first = threads.submit(deployment.disagg, "apply", "--decode-tp", 2)
            eventually(lambda: "decode-0-new" in instances(deployment))
            apply = command("apply", "--decode-block-size", 32, "--port", deployment.port)
            second = subprocess.Popen(apply, env=environment(), stderr=subprocess.PIPE, text=True)
            first_line = second.stderr.readline()
        _, said = second.communicate()
        assert (first.result().returncode, second.returncode) == (0, 0), first_line + said
    assert "decode.tp: 1 -> 2" in first.result().stdout and "Waiting for an earlier" in first_line
    assert instances(deployment, "block_size", "tp") == {"prefill-0": [16, 1], "decode-0": [32, 2]}
    assert old_ranks and not survivors(old_ranks) and instances(deployment, "pids")["prefill-0"] == before["prefill-0"]
    assert "Step 1 of 1: drain and update decode-0 in place" in said


def change_to_weights_with_their_own_template_and_context(deployment, old, new):
    [version] = instances(deployment, "version")["decode-0"]
    with load(deployment, old, new):
        options = ["--model", new, "--max-model-len", 1024, "--decode-tp", 1]
        options += ["--speculate", "ngram", "--host-cache-memory", "16MiB"]  # for the change of role
        done = deployment.disagg("apply", *options)
        assert done.returncode == 0, done.stderr
    assert instances(deployment, "block_size") == {"prefill-0": [16], "decode-0": [32]}
    assert all(each > version for [each] in instances(deployment, "version").values())
    [card] = requests.get(f"{deployment.url}/v1/models", headers=HEADERS, timeout=30).json()["data"]
    assert (card["id"], card["max_model_len"]) == ("m", 1024)


def change_a_role_in_place_though_the_caches_differ(deployment, weights):
    assert deployment.disagg("scale", "--decode-instances", 2).returncode == 0
    [pids] = instances(deployment, "pids")["decode-1"]
    with load(deployment, weights):
        eventually(lambda: instances(deployment, "running")["decode-1"] != [0])
        done = deployment.disagg("scale", "--prefill-instances", 2, "--decode-instances", 1)
        assert done.returncode == 0, done.stderr
        route = HEADERS | {"X-Disagg-Route": "prefill-1,decode-0"}  # by its cost, decode would keep every prompt
        assert requests.post(f"{deployment.url}/v1/completions", json=ROLLOUT, headers=route, timeout=60).ok
        eventually(lambda: instances(deployment, "kv_bytes_sent")["prefill-1"] != [0])
    assert instances(deployment, "pids", "block_size", "restarts")["prefill-1"] == [pids, 16, 0]
    assert deployment.disagg("scale", "--prefill-instances", 1).returncode == 0


def test_new_values_keep_the_processes_and_the_link(deployment):
    old = served_weights(deployment)
    [new] = set(deployment.weights) - {old}
    before, links = instances(deployment, "pids", "restarts"), router_status(deployment)["links"]
    with load(deployment, old, new):
        done = deployment.disagg("apply", "--model", new)
        assert done.returncode == 0, done.stderr
    assert instances(deployment, "pids", "restarts") == before and router_status(deployment)["links"] == links


def test_only_the_admin_key_lets_a_trainer_send_weights_to_a_sleeping_deployment(deployment):
    old = served_weights(deployment)
    [new] = set(deployment.weights) - {old}
    for headers, status in [({}, 401), (HEADERS, 403)]:
        assert requests.post(f"{deployment.url}/pause", headers=headers, timeout=30).status_code == status
    trainer = Trainer(deployment.url).connect()
    assert deployment.disagg("sleep", "--level", 2).returncode == 0
    assert trainer.update(tensors_of(new)).ok
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(requests.post, f"{trainer.url}/v1/completions", json=ROLLOUT, timeout=300)
        eventually(lambda: router_status(deployment)["active_requests"])
        assert deployment.disagg("wake").returncode == 0
    [choice] = waiting.result().json()["choices"]
    expected = reference_logprobs(new, ROLLOUT["prompt"], choice["token_ids"])[range(8), choice["token_ids"]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=2e-3)
    assert trainer.update(tensors_of(old)).ok
    trainer.call("/shutdown_weight_transfer_engine")


def test_weights_with_a_nan_are_taken_back(deployment):
    broken = make_checkpoint("llama", deployment.folder / "broken")
    matrix = "model.layers.1.mlp.up_proj.weight"
    edit_tensor(broken, matrix, lambda tensor: tensor[3, 3].fill_(float("nan")))
    before, weights = instances(deployment, "pids", "state"), served_weights(deployment)
    with load(deployment, weights):
        done = deployment.disagg("apply", "--model", broken, "--max-queued-requests", 100)
    assert done.returncode == 1 and f"{matrix} holds NaN" in done.stderr and "earlier settings" in done.stderr
    assert instances(deployment, "pids", "state") == before
    status = view(deployment)
    assert status["weights"] == str(weights) and status["changes"][-1]["state"] == "failed"


def test_ctrl_c_takes_a_restart_back(deployment):
    before = instances(deployment, "pids", "state")
    with (
        deployment.gate.closed(),  # so that no old instance has stopped when Ctrl-C comes
        subprocess.Popen(command("restart", deployment.config), env=environment(), stderr=subprocess.PIPE) as restart,
    ):
        assert b"Step 1 of 4" in restart.stderr.readline()
        restart.send_signal(signal.SIGINT)
        assert b"cancelled" in restart.stderr.read()
    assert restart.returncode == 130 and instances(deployment, "pids", "state") == before


def test_the_routers_options_change_at_once(deployment):
    before = instances(deployment, "pids")
    deployment.config.write_text(f"port: {deployment.port}\napi_key: {API_KEY}\nlocal_prefill_tokens: 4\n")
    assert disagg("apply", deployment.config).stdout == "local_prefill_tokens: null -> 4\n"
    assert router_status(deployment)["local_prefill_tokens"] == 4 and instances(deployment, "pids") == before
    eventually(lambda: view(deployment)["local_prefill_tokens"] == 4)  # the launcher asks the router twice a second
    assert deployment.disagg("apply", "--unset", "local_prefill_tokens").stdout == "local_prefill_tokens: 4 -> null\n"


def test_a_files_keys_come_back_after_an_apply_whose_command_was_killed(deployment):
    def apply_file(keys):
        deployment.config.write_text(f"port: {deployment.port}\napi_key: {keys}\n")
        return ("apply", str(deployment.config))

    assert disagg(*apply_file(API_KEY)).returncode == 0
    dies_once_it_has_asked = (
        "import os, runpy, launcher.cli.changes as changes; changes._follow = lambda *_: os._exit(0); "
        "runpy.run_module('launcher', run_name='__main__')"
    )
    arguments = apply_file(f"[{API_KEY}, leaked]")
    subprocess.run([sys.executable, "-c", dies_once_it_has_asked, *arguments], env=environment(), check=True)
    eventually(lambda: view(deployment)["settings"]["api_key"] == "2 keys")
    assert disagg(*apply_file(API_KEY)).returncode == 0
    assert view(deployment)["settings"]["api_key"] == "1 key"


@pytest.mark.slow
def test_a_rolling_update_outlives_its_command_and_the_router(deployment):
    assert deployment.disagg("apply", "--model", deployment.weights[1]).returncode == 0
    router = view(deployment)["router"]["pids"][0]
    apply = command("apply", "--model", deployment.weights[0], "--max-model-len", 900, "--port", deployment.port)
    with subprocess.Popen(apply, env=environment()) as applying:
        eventually(lambda: "decode-0-new" in instances(deployment))
        applying.kill()
    os.kill(router, signal.SIGKILL)
    eventually(lambda: (now := view(deployment))["ready"] and now["changes"][-1]["ended"])
    assert view(deployment)["changes"][-1]["state"] == "done"
    assert is_answer_of(deployment.weights[0], *stream(deployment, "which weights?", 16))


@pytest.mark.slow
def test_an_old_instance_that_dies_during_a_rolling_update_costs_no_request(deployment):
    assert deployment.disagg("apply", "--model", deployment.weights[0]).returncode == 0
    [[old_decode]] = instances(deployment, "pids")["decode-0"]
    with load(deployment, *deployment.weights), ThreadPoolExecutor() as threads:
        applying = threads.submit(deployment.disagg, "apply", "--model", deployment.weights[1], "--max-model-len", 800)
        eventually(lambda: "decode-0-new" in instances(deployment))
        os.kill(old_decode, signal.SIGKILL)
        assert applying.result().returncode == 0, applying.result().stderr


@pytest.mark.slow
def test_the_instance_that_serves_alone_during_an_update_in_place_may_die(deployment):
    assert deployment.disagg("apply", "--model", deployment.weights[0]).returncode == 0
    [[decode]] = instances(deployment, "pids")["decode-0"]
    with load(deployment, *deployment.weights), ThreadPoolExecutor() as threads:
        applying = threads.submit(deployment.disagg, "apply", "--model", deployment.weights[1])
        eventually(lambda: len({version for [version] in instances(deployment, "version").values()}) == 2)
        os.kill(decode, signal.SIGKILL)
        assert applying.result().returncode == 0, applying.result().stderr
