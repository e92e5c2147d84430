"""A real router in front of doubles of vLLM."""

import os
import subprocess
import sys
import uuid
from dataclasses import replace

import requests

from disagg.router.pool import InstanceInfo
from disagg.router.server import RouterServer
from disagg.settings import RouterSettings
from tests import vllm_double
from tests.deployments import eventually
from tests.local_stack import SECRET, Client


class Doubles(Client):
    """Plays the supervisor."""

    def __init__(self, *names, tokenizer_folder=None, **settings):
        self.router = RouterServer(RouterSettings("m", 0, SECRET, port=0, **settings), tokenizer_folder, None)
        super().__init__(f"http://127.0.0.1:{self.router.start()}")
        self.members, self.processes = {}, {}
        self.start(*names)

    def start(self, *names, seconds=120):
        command, env = [sys.executable, vllm_double.__file__, "serve", "m"], os.environ | {"VLLM_API_KEY": SECRET}
        self.processes |= {name: subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for name in names}
        for name in names:
            with self.processes[name].stdout as output:
                address = ("127.0.0.1", int(output.readline()))
            self.members[name] = InstanceInfo(
                name, name.partition("-")[0], "ready", uuid.uuid4().hex, (address, address), fingerprint="abc"
            )
        self.router.update(list(self.members.values()))
        eventually(lambda: all(self.instance(name)["state"] == "ready" for name in names), seconds)

    def mark(self, name, state):
        self.members[name] = replace(self.members[name], state=state)
        self.router.update(list(self.members.values()))

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def instance(self, name):
        return next(each for each in self.router.status()["instances"] if each["name"] == name)

    def ask(self, name, path):
        url = f"http://127.0.0.1:{self.members[name].addresses[0][1]}{path}"
        return requests.get(url, headers={"Authorization": f"Bearer {SECRET}"}, timeout=30).json()

    def close(self):
        for name in self.processes:
            self.kill(name)
        self.router.close()
