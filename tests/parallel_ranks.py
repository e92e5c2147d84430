"""Launches for tests that run over NCCL on GPUs (`multi_gpu`), and with the same body over gloo on the CPU (`slow`)."""

from contextlib import ExitStack

import pytest

from tests.deployments import deploy
from tests.gpu_memory import small_claim
from tests.local_stack import Client

DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.multi_gpu)]
# On a shared GPU each collective takes milliseconds, so small steps and batches keep the CUDA graphs few.
SMALL = ["--dtype", "float32", "--kv-cache-memory", "32MiB", "--host-cache-memory", "8MiB", "--max-model-len", 2048]
SMALL += ["--max-num-seqs", 4, "--max-num-batched-tokens", 64, "--target-gap-ms", 0]


def device_options(device):
    """Ranks share a GPU only if there are too few."""
    return [
        "--device",
        device,
        *(["--share-gpus", "--collectives", "nccl", *small_claim()] if device == "cuda" else []),
    ]


def launch_options(device, layout):
    """A later flag overrides an earlier one."""
    return [*device_options(device), *SMALL, *layout.split()]


def assert_graphs_are_on(deployment):
    """On GPUs, that is every instance. With several ranks, it proves that they use NCCL."""
    view = deployment.view()
    for instance in view["instances"]:
        has_graphs = "CUDA graphs" in deployment.disagg("logs", instance["name"]).stdout
        assert has_graphs == bool(instance["gpus"]), instance["name"]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def serve_with_tp(device):
    """serve_with_tp(folder, *options) is a client of one TP 2 instance. Later calls replace its model with `apply`."""
    running = []

    def serve(folder, *options):
        if running:
            done = running[0].disagg("apply", "--model", folder, "--unset", "quantization", *options)
            assert done.returncode == 0, done.stderr + running[0].disagg("logs").stdout[-8000:]
        else:
            layout = launch_options(device, "--colocated --prefill-instances 0 --decode-tp 2")
            running.append(stack.enter_context(deploy("--model", folder, *layout, *options)))
        return Client(running[0].url)

    with ExitStack() as stack:
        yield serve
