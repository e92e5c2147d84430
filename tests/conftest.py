import functools
import os
import signal

import pytest
from hypothesis import settings

from tests.triton_interpreter import interpret_kernels

os.environ.setdefault("UCX_NET_DEVICES", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
if not os.path.exists("/dev/nvidiactl"):
    interpret_kernels()

# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("multi_gpu"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is the folder of that family's tiny checkpoint."""
    import torch

    from tests.tiny_models import make_checkpoint

    torch.set_num_threads(1)  # ranks are threads of this process
    return functools.cache(lambda family, **more: make_checkpoint(family, tmp_path_factory.mktemp(family), **more))


@pytest.fixture(scope="session")
def tiny_vision(tiny, tmp_path_factory):
    """tiny_vision(family) is the folder of that family's tiny checkpoint with a vision tower."""
    from tests.tiny_vision import make_vision_checkpoint

    return functools.cache(lambda name, **more: make_vision_checkpoint(name, tmp_path_factory.mktemp(name), **more))
