"""The trainer's side of vLLM's weight routes, over gloo."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import requests
import torch
from safetensors.torch import load_file

from disagg.worker.distributed import serve_store
from disagg.worker.trainer_group import _Gloo

ADMIN_KEY = "the-key-of-the-admin"


def tensors_of(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def describe(tensors):
    return {
        "names": list(tensors),
        "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
    }


class Trainer:
    def __init__(self, url):
        self.url = url.replace("//", f"//admin:{ADMIN_KEY}@")  # the only way to give TRL's client a key
        self.group = None

    def post(self, path, body=None, **params):
        return requests.post(self.url + path, json=body, params=params, timeout=300)

    def call(self, path, body=None, **params):
        reply = self.post(path, body, **params)
        assert reply.ok, reply.text
        return reply.json()

    def get(self, name):
        return requests.get(f"{self.url}/{name}", timeout=30).json()

    def connect(self):
        size = 1 + self.get("get_world_size")["world_size"]
        store = serve_store("127.0.0.1")
        info = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1, "world_size": size}
        with ThreadPoolExecutor() as threads:
            body = {"init_info": info | {"backend": "gloo"}}
            joining = threads.submit(self.call, "/init_weight_transfer_engine", body)
            self.group = _Gloo(store, 0, size, "127.0.0.1")
            joining.result()
        return self

    def send(self, tensors):
        """One call of /update_weights, with all tensors in one buffer. Returns its reply."""
        with ThreadPoolExecutor() as threads:
            body = {"update_info": describe(tensors) | {"packed": True}}
            receiving = threads.submit(self.post, "/update_weights", body)
            with suppress(RuntimeError):  # a refusal closes the group
                self.group.broadcast(torch.cat([each.flatten().view(torch.uint8) for each in tensors.values()]), 0)
            return receiving.result()

    def update(self, *parts):
        """Returns the reply of /finish_weight_update."""
        self.call("/start_weight_update")
        for tensors in parts:
            reply = self.send(tensors)
            assert reply.ok, reply.text
        return self.post("/finish_weight_update")
