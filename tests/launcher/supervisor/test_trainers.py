"""A trainer's routes on one deployment with two routers, TP, drafts and a host cache. Each test leaves it serving."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests
import torch
from safetensors.torch import save_file

from tests.deployments import ALWAYS_HAND_OFF, deploy, eventually
from tests.local_stack import Client, events, random_prompt
from tests.tiny_models import make_checkpoint, reference_logprobs
from tests.trainer import ADMIN_KEY, Trainer, describe, tensors_of
from tests.weight_edits import edit_tensor

pytestmark = pytest.mark.slow
PROMPT = random_prompt(70)
MATRIX = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def deployment(tiny, tmp_path_factory):
    options = ["--device", "cpu", "--kv-cache-memory", "16MiB", "--decode-tp", 2, "--routers", 2, "--drain-timeout", 0]
    options += ["--speculate", "ngram", "--host-cache-memory", "16MiB", *ALWAYS_HAND_OFF]
    with deploy("--model", tiny("llama"), *options, env={"DISAGG_ADMIN_KEY": ADMIN_KEY}) as running:
        running.weights = [tiny("llama"), make_checkpoint("llama", tmp_path_factory.mktemp("v2"), seed=1)]
        yield running
        assert ADMIN_KEY not in running.disagg("logs").stdout + running.disagg("status", "--json").stdout


@pytest.fixture
def trainer(deployment):
    """It is connected, and has sent the first weights."""
    trainer = Trainer(deployment.url).connect()
    assert trainer.update(tensors_of(deployment.weights[0])).ok
    return trainer


def check_answer(weights, choice, prompt=PROMPT, tokens=slice(None)):
    answer = choice["token_ids"]
    expected = reference_logprobs(weights, prompt, answer)[range(len(answer)), answer]
    assert choice["logprobs"]["token_logprobs"][tokens] == pytest.approx(expected[tokens].tolist(), abs=2e-3)


def check_serves(deployment, weights):
    choice = Client(deployment.url).complete(PROMPT, logprobs=0)
    check_answer(weights, choice)
    return choice["usage"]["prompt_tokens_details"]["cached_tokens"]


def processes(deployment):
    return [(each["pids"], each["restarts"]) for each in deployment.status()["instances"]]


@contextmanager
def long_answer(deployment, role="decode"):
    """Yields the future of its choice, once it is being decoded."""
    client = Client(deployment.url)
    with ThreadPoolExecutor() as threads:
        future = threads.submit(client.complete, PROMPT, max_tokens=1200, logprobs=0, temperature=1)
        eventually(lambda: client.total("running", role))
        yield future


def test_a_kept_request_says_which_tokens_came_from_which_weights(deployment, trainer):
    old, new = deployment.weights
    before, links = processes(deployment), deployment.status()["links"]
    with long_answer(deployment) as answer:
        trainer.call("/pause", mode="keep", clear_cache="false")
        assert trainer.get("is_paused")["is_paused"] and trainer.get("health")["status"] == "paused"
        fingerprint = trainer.update(tensors_of(new)).json()["system_fingerprint"]
        assert not answer.done()
        trainer.call("/resume")
    first, second = answer.result()["weight_versions"]
    assert first["start"] == 0 and first["system_fingerprint"] != second["system_fingerprint"] == fingerprint
    check_answer(old, answer.result(), tokens=slice(second["start"]))
    check_answer(new, answer.result(), tokens=slice(second["start"], None))
    assert processes(deployment) == before and deployment.status()["links"] == links


def test_without_a_pause_running_requests_finish_on_the_old_weights(deployment, trainer):
    old, new = deployment.weights
    tensors = tensors_of(new)
    trainer.call("/start_weight_update")
    assert trainer.send({MATRIX: tensors.pop(MATRIX)}).ok and trainer.send(tensors).ok
    with long_answer(deployment) as answer:
        trainer.call("/finish_weight_update")
    assert "weight_versions" not in answer.result()
    check_answer(old, answer.result())
    assert check_serves(deployment, new) == 0


def test_a_pause_aborts_by_default_and_a_reset_leaves_no_hit(deployment, trainer):
    client = Client(deployment.url)
    stream = events(client.post(prompt=PROMPT, max_tokens=1500, ignore_eos=True, stream=True))
    with long_answer(deployment) as answer:
        trainer.call("/pause")
    assert answer.result()["finish_reason"] == "abort" == list(stream)[-1]["choices"][0]["finish_reason"]
    check_answer(deployment.weights[0], answer.result())
    refused = deployment.disagg("restart")
    assert refused.returncode == 2 and "paused or asleep" in refused.stderr
    trainer.call("/resume")
    assert [check_serves(deployment, deployment.weights[0]) for _ in range(2)] == [0, 64]
    assert trainer.call("/reset_prefix_cache", {"reset_running_requests": True}) == {"success": True}
    assert [check_serves(deployment, deployment.weights[0]) for _ in range(4)] == [0, 64, 64, 64]


def test_a_restarted_instance_loads_the_trainers_weights_and_waits_for_the_wake(deployment, trainer):
    new = deployment.weights[1]
    assert trainer.update(tensors_of(new)).ok
    assert deployment.disagg("sleep").returncode == 0 and deployment.view()["pause"] == "sleeping"
    os.kill(deployment.instance("prefill-0")["pids"][0], signal.SIGKILL)
    os.kill(deployment.view()["router"]["pids"][0], signal.SIGKILL)
    eventually(lambda: [each["state"] for each in deployment.view()["router"]["processes"]] != ["ready"] * 2)
    eventually(lambda: [each["state"] for each in deployment.view()["router"]["processes"]] == ["ready"] * 2)
    assert deployment.view()["instances"][0]["pids"] == []
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(check_serves, deployment, new)
        eventually(lambda: deployment.status()["active_requests"])
        assert deployment.disagg("wake").returncode == 0
        waiting.result()
    eventually(lambda: all(each["state"] == "ready" for each in deployment.status()["instances"]))


def states(deployment):
    return [each["state"] for each in deployment.view()["instances"]]


def test_sleep_returns_only_once_a_restarting_instance_sleeps_too(deployment, trainer):
    pids, restarts = processes(deployment)[0]
    os.kill(pids[0], signal.SIGKILL)
    eventually(lambda: processes(deployment)[0][1] > restarts)
    trainer.call("/sleep")
    stages = [each["stage"] for each in deployment.view()["instances"]]
    trainer.call("/wake_up")
    assert stages == ["ready"] * 2
    check_serves(deployment, deployment.weights[0])


def test_an_update_that_no_instance_could_check_is_refused(deployment, trainer):
    trainer.call("/pause")
    for pids, _ in processes(deployment):
        os.kill(pids[0], signal.SIGKILL)
    eventually(lambda: states(deployment) == ["restarting"] * 2)
    reply = trainer.update({MATRIX: tensors_of(deployment.weights[1])[MATRIX] * float("nan")})
    trainer.call("/resume")
    assert reply.status_code == 400 and "the old weights stay" in reply.text
    check_serves(deployment, deployment.weights[0])
    eventually(lambda: states(deployment) == ["ready"] * 2)


def test_skyrls_calls_with_discarded_weights(deployment, trainer):
    def rpc(method, **kwargs):
        return trainer.call("/collective_rpc", {"method": method, "kwargs": kwargs})

    old, new = deployment.weights
    trainer.call("/sleep", level=2)
    assert trainer.call("/wake_up")["status"] == "awake"
    check_serves(deployment, old)

    trainer.call("/sleep", level=2)
    assert trainer.call("/wake_up", tags="weights")["status"] == "sleeping"
    rpc("skyrl_start_weight_update", is_checkpoint_format=True)
    with ThreadPoolExecutor() as threads:
        receiving = threads.submit(rpc, "update_weights_nccl", update_info=describe(tensors_of(new)))
        for tensor in tensors_of(new).values():
            trainer.group.broadcast(tensor.flatten().view(torch.uint8), 0)
        receiving.result()
    rpc("skyrl_finish_weight_update")
    assert trainer.get("is_sleeping")["is_sleeping"]
    trainer.call("/wake_up", tags="kv_cache")
    check_serves(deployment, new)

    with long_answer(deployment) as answer:
        trainer.call("/pause", mode="keep")
        rpc("skyrl_sleep_for_weight_sync", offload_kv=True)
        rpc("skyrl_wake_for_weight_sync", tags=["weights", "kv_cache"])
        assert trainer.get("is_paused")["is_paused"]
        trainer.call("/resume")
    check_answer(new, answer.result())
    assert "no method 'eval'" in trainer.post("/collective_rpc", {"method": "eval"}).text


def test_a_bad_update_leaves_the_old_weights(deployment, trainer):
    before, tensors = processes(deployment), tensors_of(deployment.weights[1])
    reply = trainer.update(tensors | {MATRIX: tensors[MATRIX] * float("nan")})
    assert reply.status_code == 400 and f"{MATRIX} holds NaN" in reply.text

    for wrong, words in [({MATRIX: torch.ones(3)}, "the model needs"), ({"base.w": torch.ones(3)}, "no tensor base.w")]:
        trainer.call("/start_weight_update")
        assert words in trainer.send(wrong).text
        assert trainer.post("/finish_weight_update").status_code == 400
        trainer.connect()

    trainer.call("/start_weight_update")
    with ThreadPoolExecutor() as threads:  # the trainer dies halfway
        receiving = threads.submit(trainer.post, "/update_weights", {"update_info": describe(tensors)})
        trainer.group.broadcast(next(iter(tensors.values())).flatten().view(torch.uint8), 0)
        trainer.group = None
    assert "The old weights stay" in receiving.result().text
    check_serves(deployment, deployment.weights[0])
    assert processes(deployment) == before


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/pause?mode=later", None, "'later'"),
        ("/sleep?level=3", None, "level"),
        ("/wake_up?tags=all", None, "tags"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": ""}}, "CUDA IPC"),
        ("/update_weights", [], "Expected `object"),
        ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "world_size": 2}}, "master_address"),
    ],
)
def test_bad_input_is_named(deployment, path, body, words):
    reply = Trainer(deployment.url).post(path, body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_stalled_client_holds_new_weights_up_only_until_the_timeout(deployment, trainer):
    body = {"prompt": PROMPT, "max_tokens": 1900, "n": 64, "ignore_eos": True, "stream": True}
    with requests.post(f"{deployment.url}/v1/completions", json=body, stream=True, timeout=300) as reply:
        done = deployment.disagg("apply", "--model", deployment.weights[1], "--version-timeout", 0, "--json")
        assert done.returncode == 0 and "a trainer has sent" in done.stderr, done.stderr
        assert [step["update"] for step in json.loads(done.stdout)["steps"]] == [["prefill-0"], ["decode-0"]]
        assert list(events(reply))[-1]["error"]["code"] == "version_retired"
    check_serves(deployment, deployment.weights[1])
    assert deployment.disagg("apply", "--model", deployment.weights[0], "--unset", "version_timeout").returncode == 0


def test_overwritten_files_never_cost_the_weights_that_are_serving(deployment, tmp_path):
    old, new = deployment.weights
    folder = shutil.copytree(new, tmp_path / "model")
    assert deployment.disagg("apply", "--model", folder).returncode == 0
    before = processes(deployment)
    edit_tensor(folder, MATRIX, lambda tensor: tensor[0].fill_(float("inf")))
    failed, refused = deployment.disagg("apply"), deployment.disagg("sleep", "--level", 2)
    assert failed.returncode == 1 and f"{MATRIX} holds NaN" in failed.stderr
    assert refused.returncode == 2 and "cannot be loaded again" in refused.stderr
    check_serves(deployment, new)
    assert processes(deployment) == before
    assert deployment.disagg("apply", "--model", old).returncode == 0


def test_a_head_that_is_no_longer_tied_gets_new_processes(tmp_path):
    tied = make_checkpoint("llama", tmp_path / "tied", tie_word_embeddings=True)
    untied = shutil.copytree(tied, tmp_path / "untied", ignore=shutil.ignore_patterns("model*"))
    tensors = tensors_of(tied)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}, untied / "model.safetensors")
    with deploy(tied, "--device", "cpu", "--colocated", "--prefill-instances", 0) as deployment:
        before = processes(deployment)
        done = deployment.disagg("apply", "--model", untied)
        assert done.returncode == 0 and processes(deployment) != before, done.stderr
        check_serves(deployment, untied)

        before = processes(deployment)
        with long_answer(deployment, role="colocated") as answer:  # its only instance must finish this first
            edit_tensor(untied, MATRIX, lambda tensor: tensor.mul_(2))
            assert deployment.disagg("apply").returncode == 0
        assert len(answer.result()["token_ids"]) == 1200 and processes(deployment) == before
        check_serves(deployment, shutil.copytree(untied, tmp_path / "edited"))


def test_a_wake_fails_if_the_discarded_weights_were_overwritten(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    with deploy(folder, "--device", "cpu", "--colocated", "--prefill-instances", 0) as deployment:
        assert deployment.disagg("sleep", "--level", 2).returncode == 0
        edit_tensor(folder, MATRIX, lambda tensor: tensor.mul_(2))
        failed = deployment.disagg("wake")
        assert failed.returncode == 1 and ".safetensors changed" in failed.stderr
        assert deployment.disagg("apply").returncode == 0
        check_serves(deployment, folder)
