"""The life of LoRA adapters in a real deployment: loaded, replaced and unloaded under load, and through a crash."""

import os
import shutil
import signal
from itertools import islice

import pytest
import requests

from tests.deployments import deploy, eventually
from tests.local_stack import Client, events, random_prompt
from tests.tiny_adapters import UNEVEN, assert_greedy_like_peft, make_adapter
from tests.tiny_models import reference_model
from tests.trainer import ADMIN_KEY

pytestmark = pytest.mark.slow
PROMPTS = [random_prompt(40)]
LONG = dict(prompt=PROMPTS[0], max_tokens=1500, temperature=0, ignore_eos=True, return_token_ids=True)


def test_adapters_change_under_load_and_no_answer_mixes_two(tiny, tmp_path):
    model, base = tiny("llama"), {"m": reference_model(tiny("llama"))}
    first, second, third = (make_adapter(model, tmp_path / str(seed), seed, **UNEVEN) for seed in range(3))
    options = ["--device", "cpu", "--kv-cache-memory", "16MiB", "--served-model-name", "m", "--routers", 2]
    options += ["--prefill-tp", 2, "--lora-modules", f"a={tmp_path / '0'}", "--max-loras", 2]
    with deploy(model, *options, env={"DISAGG_ADMIN_KEY": ADMIN_KEY}) as deployment:
        client = Client(deployment.url)

        def admin(action, key=ADMIN_KEY, **body):
            return client.post(f"/v1/{action}_lora_adapter", {"Authorization": f"Bearer {key}"}, **body)

        def names():
            return [each["id"] for each in requests.get(f"{deployment.url}/v1/models", timeout=30).json()["data"]]

        assert_greedy_like_peft(client, base | {"a": first}, PROMPTS)
        expected = client.complete(**LONG, model="a")["token_ids"]
        pids = [each["pids"] for each in client.status()["instances"]]

        # The same folder now has other weights. A stream that began before keeps the old ones, through a crash too.
        chunks = events(client.post(**LONG, model="a", stream=True))
        received = list(islice(chunks, 2))
        os.kill(decode := deployment.instance("decode-0")["pids"][0], signal.SIGSTOP)
        shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True)
        again = dict(lora_name="a", lora_path=str(tmp_path / "0"))
        assert admin("load", key="another", **again).status_code == 403
        assert "load_inplace" in admin("load", **again).text
        os.kill(decode, signal.SIGKILL)
        assert admin("load", **again, load_inplace=True).ok
        shutil.rmtree(tmp_path / "0")
        assert [token for each in (*received, *chunks) for token in each["choices"][0]["token_ids"]] == expected
        assert deployment.instance("decode-0")["restarts"] == 1
        assert_greedy_like_peft(client, base | {"a": second}, PROMPTS)

        refused = admin("load", lora_name="b", lora_path=str(model))
        assert refused.status_code == 400 and "adapter_config.json" in refused.text
        assert client.post("/pause", {"Authorization": f"Bearer {ADMIN_KEY}"}).ok  # as a trainer does
        assert admin("load", lora_name="b", lora_path=str(tmp_path / "2")).ok
        assert client.post("/resume", {"Authorization": f"Bearer {ADMIN_KEY}"}).ok
        assert admin("unload", lora_name="a").ok and names() == ["m", "b"]
        assert client.post(model="a", prompt="x").status_code == 404

        done = deployment.disagg("apply", "--lora-modules", f"b={tmp_path / '1'}", "--lora-modules", f"c={tmp_path}/2")
        assert done.returncode == 0, done.stderr
        assert_greedy_like_peft(client, base | {"b": second, "c": third}, PROMPTS)
        chat = dict(model="c", max_tokens=2, messages=[{"role": "user", "content": "Hello"}])
        assert client.post("/v1/messages", **chat).json()["model"] == "c"
        assert client.post("/v1/responses", model="c", max_output_tokens=16, input="Hello").json()["model"] == "c"
        digest = client.post("/v1/chat/completions", **chat).json()["system_fingerprint"].partition("+")[2]
        assert f"c ({digest})" in deployment.disagg("status").stdout
        assert deployment.instance("prefill-0")["pids"] == pids[0]
        eventually(lambda: "An adapter is freed" in deployment.disagg("logs").stdout)
