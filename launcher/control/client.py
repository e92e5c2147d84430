"""The operator's side: asks a running launcher, or stops it."""

import signal
from typing import Any

import requests

from launcher.control.record import Record, find_running, none_on
from launcher.errors import Failed
from topology.errors import Refused

TEARDOWN_SECONDS = 20


def ask(port: int, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """A GET is answered at once; a POST, which has a `body`, when its work is done."""
    if (record := find_running(port)) is None:
        raise Failed(none_on(port))
    if record.control_port is None:
        raise Failed(f"The deployment on port {port} is still starting Ray. Try again in a moment.")
    with requests.Session() as session:
        session.trust_env = False  # the token must not go to a proxy
        try:
            reply = session.request(
                "GET" if body is None else "POST",
                f"http://127.0.0.1:{record.control_port}{path}",
                json=body,
                headers={"Authorization": f"Bearer {record.token}"},
                timeout=(5, 10 if body is None else None),
            )
        except requests.RequestException:
            raise Failed(
                f"The launcher of port {port} (pid {record.launcher.pid}) does not answer. "
                f"See `disagg logs --port {port}`; `disagg down --port {port}` ends it."
            ) from None
    answer: dict[str, Any] = reply.json()
    if not reply.ok:
        raise (Refused if reply.status_code == 400 else Failed)(answer["error"])
    return answer


def stop(record: Record) -> None:
    """By signal, which only the owner may send, and which works on a launcher that no longer answers."""
    record.launcher.signal(signal.SIGTERM)
    record.launcher.signal(signal.SIGCONT)
    if not record.launcher.wait(record.drain_timeout + TEARDOWN_SECONDS):
        record.launcher.signal(signal.SIGKILL)
    for keeper in record.keepers:
        keeper.signal(signal.SIGCONT)
    if left := [each.pid for each in (record.launcher, *record.keepers) if not each.wait(60)]:
        raise Failed(f"Process {left[0]} or one below it survives SIGKILL. Look for a stuck GPU driver in dmesg.")
