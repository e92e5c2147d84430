"""TRL's own clients, if `trl` is installed. vLLM's NCCL calls need a GPU, so gloo stands in for those two functions."""

import socket
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from disagg.worker.trainer_group import _Gloo
from tests.answers import assert_greedy_like_transformers
from tests.deployments import deploy
from tests.local_stack import Client, random_prompt
from tests.tiny_models import reference_model
from tests.trainer import ADMIN_KEY, Trainer, describe

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def open_endpoint(info):
    """As vLLM does, it waits until every rank has connected to the store."""
    address, size = (info["master_address"], info["master_port"]), info["world_size"]
    store = dist.TCPStore(
        *address, size, True, use_libuv=False, master_listen_fd=socket.create_server(address).detach()
    )
    return _Gloo(store, 0, size, "127.0.0.1")


def broadcast_packed(iterator, group, src, post_iter_func):
    group.broadcast(torch.cat([post_iter_func(each).flatten().view(torch.uint8) for each in iterator]), src)


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_trls_clients_update_a_deployment_that_has_api_keys(tiny, family):
    transfer = pytest.importorskip("trl.generation.weight_transfer")
    pytest.importorskip("accelerate").PartialState()  # TRL's logger needs it
    vllm = SimpleNamespace(
        is_vllm_available=lambda: True,
        _HAS_STATEFUL_TRAINER_ENGINE=True,
        get_ip=lambda: "127.0.0.1",
        get_open_port=free_port,
        open_trainer_endpoint=open_endpoint,
        packed_nccl_broadcast_producer=broadcast_packed,
    )
    options = ["--device", "cpu", "--kv-cache-memory", "16MiB", "--api-key", "a-client", "--admin-key", ADMIN_KEY]
    with deploy(tiny(family), *options) as deployment, patch.multiple(transfer, create=True, **vars(vllm)):
        url = Trainer(deployment.url).url
        server = transfer.AsyncVLLMClient(url, timeout=300)
        assert server.get_max_model_len() > 0
        client = transfer.WeightTransferClient(server, describe(dict(reference_model(tiny(family)).named_parameters())))
        client.init_weight_transfer()
        for folder in (tiny(family, seed=1), tiny(family, seed=2)):
            client.pause()
            client.send_weights((name, each.detach()) for name, each in reference_model(folder).named_parameters())
            client.resume()
            assert_greedy_like_transformers(Client(url), folder, [random_prompt(40)])
