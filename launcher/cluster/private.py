"""A Ray of the deployment's own: on loopback, behind a fresh token, and calling nobody."""

import json
import os
import secrets
import site
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import Failed
from launcher.processes.kept import KeptProcess
from topology.inventory import Gpu

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps every listener on loopback
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill our ranks for the memory that other programs use
    "RAY_worker_niceness": "0",  # by default, any other process would come before the ranks
    "RAY_enable_worker_prestart": "0",  # these three: no idle worker for each core
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
}


class PrivateRay:
    """Starts in the background; `wait` gives its address."""

    def __init__(self, gpus: Sequence[Gpu], dashboard: bool, log: Path) -> None:
        self.token, self._log = secrets.token_hex(32), log
        # Not under TMPDIR, which is often too long for the paths of Ray's sockets.
        self._folder = Path(tempfile.mkdtemp(prefix="disagg-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
        # Unless its home holds this file, Ray's dashboard asks cloud metadata addresses where it runs.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "HOME": str(self._folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_TOKEN": self.token,
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.id) for gpu in gpus),
        }
        script = Path(__file__).with_name("head.py")
        command = [sys.executable, "-P", str(script), str(self._folder), str(len(gpus)), str(dashboard)]
        with log.open("ab") as output:
            self.process = KeptProcess(command, os.environ | SETTINGS | env, output, scratch=self._folder)

    def wait(self) -> str:
        while not (found := self._folder / "address.json").exists():
            self.check()
            time.sleep(0.05)
        return str(json.loads(found.read_text())["address"])

    def check(self) -> None:
        if (status := self.process.exit_status) is not None:
            last_words = "\n".join(self._log.read_text(errors="replace").splitlines()[-5:])
            raise Failed(f"Ray ended with status {status}. Its log is {self._log}, and ends:\n{last_words}")
