"""After an upgrade, the commands must still find and stop a deployment that version 0.1.0 launched.

The files in release_0_1/ were recorded from a real deployment of that version.
"""

import json
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.cli.operations import _render
from launcher.supervisor.record import LaunchRecord
from tests.deployments import disagg

RECORDED = Path(__file__).with_name("release_0_1")
STATE = json.loads((RECORDED / "state.json").read_text())
STATUS = (RECORDED / "status.json").read_bytes()
REFUSAL = "A deployment needs at least 1 prefill and 1 decode instance. To end it, use `disagg down`."


class OldControlEndpoint(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.calls.append(("GET", self.path, None))
        self.reply(200, STATUS)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(("POST", self.path, body))
        if 0 in body.values():
            self.reply(400, json.dumps({"error": REFUSAL}).encode())
        else:
            self.reply(200, STATUS)

    def reply(self, status, body):
        authorized = self.headers["Authorization"] == f"Bearer {STATE['token']}"
        self.send_response(status if authorized else 401)
        self.end_headers()
        self.wfile.write(body)


def old_process_id(process):
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    start_ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[21]
    return {"pid": process.pid, "birth": f"{boot_id}/{start_ticks}"}


@pytest.fixture
def old(tmp_path):
    """Stands in for the launcher, and for its subreaper, which ends a moment after the launcher does."""
    launcher = subprocess.Popen(["sleep", "1000"], stdout=subprocess.PIPE)
    subreaper = subprocess.Popen(["sh", "-c", "cat; sleep 1"], stdin=launcher.stdout)
    server = HTTPServer(("127.0.0.1", 0), OldControlEndpoint)
    server.calls = []
    threading.Thread(target=server.serve_forever, daemon=True).start()

    folder = tmp_path / "disagg" / socket.gethostname() / "1798231673026148759-uxnyeja_"
    folder.mkdir(parents=True)
    live = {
        "folder": str(folder),
        "control_port": server.server_port,
        "launcher": old_process_id(launcher),
        "keepers": [old_process_id(subreaper)],
    }
    (folder / "state.json").write_text(json.dumps(STATE | live))
    (folder / "decode-0.log").write_text("[rank 0] decode-0 is ready\n")

    def run(*arguments):
        return disagg(*arguments, "--port", STATE["port"], env={"XDG_STATE_HOME": str(tmp_path)})

    with launcher, subreaper, server:
        yield SimpleNamespace(run=run, launcher=launcher, subreaper=subreaper, calls=server.calls)
        launcher.kill()
        server.shutdown()


def test_status_prints_what_the_old_version_printed(old):
    assert old.run("status").stdout == (RECORDED / "status.txt").read_text()
    assert json.loads(old.run("status", "--json").stdout) == json.loads(STATUS)
    assert old.calls == [("GET", "/status", None)] * 2


def test_status_works_while_a_rollout_has_stopped_every_instance():
    text = _render(json.loads(STATUS) | {"instances": [], "links": [], "ready": False}, as_json=False)
    assert "not ready" in text and "INSTANCE" not in text


def test_scale_sends_the_old_request_and_understands_a_refusal(old):
    assert old.run("scale", "--decode-instances", 1).returncode == 0
    assert old.calls == [("POST", "/scale", {"prefill": None, "decode": 1})]
    refused = old.run("scale", "--prefill-instances", 0)
    assert (refused.returncode, refused.stderr) == (2, f"error: {REFUSAL}\n")


def test_down_waits_for_every_process_and_the_logs_stay(old):
    assert old.run("down").returncode == 0
    assert (old.launcher.poll(), old.subreaper.poll()) == (-signal.SIGTERM, 0)
    assert old.run("status").returncode == 1
    assert old.run("logs").stdout == "decode-0 | [rank 0] decode-0 is ready\n"


def test_a_new_state_file_has_the_old_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    written = json.loads(Path(LaunchRecord.create(1, 30.0).folder, "state.json").read_text())
    assert written.keys() >= STATE.keys()  # older commands ignore the keys that they do not know
    assert written["launcher"].keys() == STATE["launcher"].keys()
