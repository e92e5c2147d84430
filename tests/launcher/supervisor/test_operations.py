"""An operator's day with one deployment. The tests share it, and each leaves it serving."""

import asyncio
import ipaddress
import json
import logging
import os
import re
import signal
import stat
import subprocess
from contextlib import suppress
from pathlib import Path
from unittest.mock import AsyncMock

import psutil
import pytest
import requests

from launcher.supervisor.control import ControlServer
from launcher.supervisor.record import LaunchRecord
from tests.deployments import ROOT, command, deploy, disagg, environment, eventually, survivors
from tests.local_stack import events

PROMPT = "the secret of the prompt"


@pytest.fixture(scope="module")
def deployment(tiny, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "config.json"
    options = {"max_restarts": 1, "kv_cache_memory": "16MiB", "decode": {"tp": 2}}
    options |= {"model": str(tiny("llama")), "device": "cpu"}
    config.write_text(json.dumps(options))
    with deploy(config, dashboard=True) as running:
        running.options = options
        running.answer = running.complete(PROMPT)["choices"]
        yield running
        processes = running.processes()
        assert running.disagg("apply", "--drain-timeout", 0).returncode == 0
        body = {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with requests.post(f"{running.url}/v1/completions", json=body, stream=True, timeout=120) as unfinished:
            done = running.disagg("down")
            assert done.returncode == 0 and "1 request outlasted the drain" in done.stderr, done.stderr
            assert list(events(unfinished))[-1]["error"]["code"] == "server_shutdown"
        assert not survivors(processes) and running.launcher.wait() == 0
        assert running.launcher.stdout.read() == ""  # after the one line of JSON, whatever has died since


def ask_ray(deployment, url):
    token = Path(deployment.view()["logs"], "dashboard-token").read_text()
    assert requests.get(url, timeout=30).status_code in (401, 403)
    return lambda: requests.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=30)


def test_every_socket_stays_on_loopback(deployment):
    connections = []
    for process in deployment.processes():
        with suppress(psutil.NoSuchProcess):  # Ray ends its idle workers
            connections += process.net_connections()
    addresses = {address.ip for each in connections for address in (each.laddr, each.raddr) if address}
    assert addresses and all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)


def test_ranks_run_on_their_planned_cores_and_the_launcher_has_no_torch(deployment):
    cores = [psutil.Process(pid).cpu_affinity() for each in deployment.view()["instances"] for pid in each["pids"]]
    assert len(cores) == 3 and sum(map(len, cores)) == max(3, len(os.sched_getaffinity(0)))
    assert "libtorch" not in Path(f"/proc/{deployment.launcher.pid}/maps").read_text()


def test_status_shows_instances_and_links(deployment):
    text = deployment.disagg("status").stdout
    assert re.search(r"prefill-0 +ready", text) and re.search(r"prefill-0 -> decode-0: [\d.]+ .B/s", text)
    watch = command("status", "--watch", "--json", "--port", deployment.port)
    with subprocess.Popen(watch, env=environment(), stdout=subprocess.PIPE) as watcher:
        views = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        watcher.terminate()
    assert all(each["ready"] for each in views)


def test_only_the_owner_of_the_state_file_can_operate(deployment):
    folder = Path(deployment.view()["logs"])
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "state.json", folder / "dashboard-token")]
    assert modes == [0o700, 0o600, 0o600]
    url = f"http://127.0.0.1:{json.loads((folder / 'state.json').read_text())['control_port']}"
    assert requests.get(f"{url}/status", timeout=30).status_code == 401
    wrong = {"Authorization": "Bearer wrong"}
    assert requests.post(f"{url}/scale", json={"decode": 2}, headers=wrong, timeout=30).status_code == 401


def test_rays_files_and_the_ranks_shared_memory_are_private(deployment):
    [subreaper] = psutil.Process(deployment.launcher.pid).children()
    folder = Path(subreaper.cmdline()[3])
    logs = list(folder.glob("**/logs/worker-*"))
    assert logs and not any(path.stat().st_mode & 0o077 for path in (folder, *logs))
    pids = {str(process.pid) for process in deployment.processes()}
    segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert {mode[-2:] for _, _, mode, _, creator, *_ in segments if creator in pids} <= {"00"}


def test_a_malformed_request_to_the_launcher_is_not_logged(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record = LaunchRecord.create(1, drain_timeout=0)
    server = ControlServer(record.token, None, AsyncMock(), None)
    head = f"POST /apply HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {record.token}"

    async def send_both():
        port = await server.start()
        for rest in ("\x01\r\n\r\n", '\r\nTransfer-Encoding: chunked\r\n\r\n{"api_key": "hunter2"}\r\n'):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write((head + rest).encode())
            assert b" 400 " in await reader.readline()
            writer.close()
        await server.close()

    with caplog.at_level(logging.DEBUG):
        asyncio.run(send_both())
    assert record.token not in caplog.text and "hunter2" not in caplog.text


def test_apply_rotates_keys_and_names_what_differs_from_the_file(deployment, tmp_path):
    def accepted():
        url, keys = f"{deployment.url}/v1/models", ("old", "new", "stale")
        return [key for key in keys if requests.get(url, headers={"X-Api-Key": key}, timeout=30).ok]

    def apply(*arguments):
        done = disagg("apply", *arguments, "--port", deployment.port, env={"DISAGG_API_KEY": "stale"})
        assert done.returncode == 0, done.stderr
        return done

    config = tmp_path / "config.json"
    config.write_text(json.dumps(deployment.options | {"api_key": "old"}))
    try:
        assert "differ" not in apply(config).stderr and accepted() == ["old"]
        apply("--api-key", "new", "--max-queued-requests", 7)
        again = apply(config, "--json")
        assert accepted() == ["new"] and "already has" not in again.stderr
        assert "max_queued_requests: 7, where the file means 2048" in again.stderr
        assert [each["name"] for each in json.loads(again.stdout)["differs_from_file"]] == [
            "api_key",
            "max_queued_requests",
        ]
        settings = deployment.view()["settings"]
        assert (settings["api_key"], settings["max_queued_requests"], settings["decode.tp"]) == ("1 key", 7, 2)
    finally:
        apply("--unset", "api_key", "--unset", "max_queued_requests")


def test_logs_follow_a_request_and_hold_no_prompt_or_token(deployment):
    request = deployment.complete(PROMPT, cache_salt="so that it is handed off")["id"].removeprefix("cmpl-")
    for name in ("router", "prefill-0", "decode-0"):
        eventually(lambda name=name: request in deployment.disagg("logs", name).stdout)
    folder, text = Path(deployment.view()["logs"]), deployment.disagg("logs").stdout
    tokens = [json.loads((folder / "state.json").read_text())["token"], (folder / "dashboard-token").read_text()]
    assert "decode-0 | [rank 1]" in text and not any(secret in text for secret in (PROMPT, *tokens))
    unknown = deployment.disagg("logs", "../state")
    assert unknown.returncode == 2 and "decode-0" in unknown.stderr


def test_rays_dashboard_names_each_actor(deployment):
    actors = ask_ray(deployment, f"{deployment.dashboard}/api/v0/actors?detail=1")().json()["data"]["result"]["result"]
    shown = {each["repr_name"]: each["pid"] for each in actors if each["state"] == "ALIVE"}
    for instance in deployment.status()["instances"]:
        assert [shown[f"{instance['name']} rank {rank}"] for rank in range(instance["tp"])] == instance["pids"]


def test_grafanas_metrics_are_served_by_the_router_and_by_ray(deployment):
    panels = json.loads((ROOT / "examples/monitoring/grafana.json").read_text())["panels"]
    queries = [query["expr"] for panel in panels for query in panel.get("targets", ())]
    used = set(re.findall(r"disagg_\w+", " ".join(queries)))
    served = set(re.findall(r"disagg_\w+", requests.get(f"{deployment.url}/metrics", timeout=30).text))
    assert len(used) > 15 and used <= served
    discovery = ask_ray(deployment, f"{deployment.dashboard}/api/prometheus/sd")
    [job] = eventually(lambda: [each for each in discovery().json() if each["targets"]])  # Ray lists them every 5 s
    scrape = ask_ray(deployment, f"http://{job['targets'][0]}/metrics")
    assert eventually(lambda: re.search(r'ray_disagg_kv_bytes_sent_total{.*name="prefill-0".*} [1-9]', scrape().text))


def test_a_second_launch_on_the_port_is_refused(deployment, tiny):
    done = disagg("launch", "--model", tiny("llama"), "--port", deployment.port, "--detach")
    assert done.returncode == 2 and f"disagg down --port {deployment.port}" in done.stderr


@pytest.mark.slow
def test_a_neighbour_comes_and_is_killed_without_a_trace(deployment, tiny):
    options = ["--model", tiny("llama"), "--device", "cpu", "--port", 0, "--api-key", "k", "--detach"]
    launch = disagg("launch", *options, env={"SSH_CONNECTION": "x"})  # returns, so it has let go of both pipes
    assert launch.returncode == 0, launch.stderr
    port = re.search(r"disagg down --port (\d+)", launch.stdout)[1]
    try:
        neighbour = json.loads(disagg("status", "--json", "--port", port).stdout)
        assert neighbour["ready"] and neighbour["dashboard"] not in (None, deployment.dashboard)
        assert f"-L {port}:127.0.0.1:{port}" in launch.stdout and "dashboard-token" in launch.stdout
        example = re.search(r"curl .*", launch.stdout)[0]
        assert b"choices" in subprocess.check_output(example, shell=True, env=os.environ | {"DISAGG_API_KEY": "k"})
        launcher = psutil.Process(neighbour["launcher_pid"])
        processes = launcher.children(recursive=True)
        os.kill(neighbour["instances"][0]["pids"][0], signal.SIGSTOP)
        launcher.kill()
        eventually(lambda: not survivors(processes))
    finally:
        assert disagg("down", "--port", port).returncode == 0
    assert disagg("status", "--port", port).returncode == 1
    assert deployment.complete(PROMPT)["choices"] == deployment.answer


def test_a_dead_router_comes_back_on_its_port(deployment):
    def recovered():
        now = deployment.view()
        return now if now["router"]["restarts"] and now["ready"] else None

    before = deployment.view()
    os.kill(before["router"]["pids"][0], signal.SIGKILL)
    after = eventually(recovered)
    assert [each["pids"] for each in after["instances"]] == [each["pids"] for each in before["instances"]]
    assert deployment.complete(PROMPT)["choices"] == deployment.answer


def test_a_dead_rank_restarts_its_instance_up_to_the_limit_and_scale_replaces_it(deployment):
    old = [psutil.Process(pid) for pid in deployment.instance("decode-0")["pids"]]
    old[1].send_signal(signal.SIGABRT)
    eventually(lambda: not survivors([old[1]]))  # its engine goes on serving while Ray's handler prints the stack
    assert deployment.complete(PROMPT)["choices"] == deployment.answer  # it waits, and then crosses a new link
    assert not survivors(old) and deployment.instance("decode-0")["restarts"] == 1
    assert "SIGABRT" in deployment.disagg("logs", "decode-0").stdout  # which native code wrote

    os.kill(deployment.instance("decode-0")["pids"][0], signal.SIGKILL)
    eventually(lambda: deployment.instance("decode-0")["state"] == "failed")
    assert requests.get(f"{deployment.url}/health", timeout=30).status_code == 503
    assert "decode-0 last failed because" in deployment.disagg("status").stdout

    assert deployment.disagg("scale", "--decode-instances", 1).returncode == 0
    assert deployment.complete(PROMPT)["choices"] == deployment.answer


@pytest.mark.parametrize("number", [0, 5000, -1, "many"])
def test_an_impossible_size_changes_nothing(deployment, number):
    before = [each["pids"] for each in deployment.status()["instances"]]
    done = deployment.disagg("scale", "--decode-instances", number)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert [each["pids"] for each in deployment.status()["instances"]] == before
