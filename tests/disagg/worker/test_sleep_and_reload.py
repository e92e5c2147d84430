"""Real ranks are suspended, give their memory back, and take other weights. On a GPU, their graphs must survive."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.settings import AWAKE, Residency
from disagg.worker.loading import WeightSource
from tests.answers import logprob_errors
from tests.deployments import environment, eventually
from tests.disagg.models.test_vision import assert_like_transformers
from tests.local_stack import local_stack, random_prompt
from tests.tiny_vision import picture

PROMPTS = [random_prompt(70), random_prompt(9)]
ON_GPU = dict(device="cuda", enable_sleep_mode=True, kv_cache_bytes=1 << 30, max_num_seqs=4, max_num_batched_tokens=64)
WIDE = dict(intermediate_size=8192, num_hidden_layers=2)  # so that its matrices are large enough to be released


def maintain(stack, *residencies, folder=None):
    """What the supervisor does for every instance."""
    workers = [worker for ranks in stack.ranks.values() for worker in ranks]
    for worker in workers if folder else ():
        worker.weights.stage(WeightSource(folder), folder.name)
    assert not folder or all(worker.weights.staged.result(60) for worker in workers)
    for worker in workers:
        worker.suspend()
    eventually(lambda: all(worker.is_quiescent for worker in workers))
    for residency in residencies:
        for worker in workers:
            worker.maintain(residency, loads_staged=bool(folder) and residency == AWAKE)
        eventually(lambda: stack.errors or all(worker.stage == "ready" for worker in workers))
        assert not stack.errors and not any(worker.refusal for worker in workers)
    for name, ranks in stack.ranks.items():
        for worker in ranks:
            worker.resume()
        stack.members[name] = replace(stack.members[name], fingerprint=next(iter(ranks)).fingerprint)
    stack.router.update(list(stack.members.values()))


def check_serves(stack, folder):
    errors, _ = logprob_errors(stack, folder, PROMPTS)
    assert errors.max() < 2e-3


@pytest.mark.parametrize(
    "prefill, decode",
    [
        (dict(pp=2), dict(dp=2, expert_parallel=True)),
        pytest.param(dict(tp=2, host_cache_bytes=4 << 20), dict(tp=2), marks=pytest.mark.slow),
    ],
)
def test_every_rank_sleeps_and_wakes_with_other_weights(tiny, prefill, decode):
    old, new = tiny("mixtral"), tiny("mixtral", seed=1)
    with local_stack(old, {"prefill-0": prefill, "decode-0": decode}) as stack:
        links = stack.status()["links"]
        check_serves(stack, old)
        maintain(stack, Residency("host", has_kv_cache=False), AWAKE)
        check_serves(stack, old)
        maintain(stack, Residency("discarded", has_kv_cache=False), AWAKE, folder=new)
        check_serves(stack, new)
        assert stack.status()["links"] == links


@pytest.mark.gpu
def test_cuda_graphs_survive_sleep_and_new_weights(tiny):
    old, new = tiny("llama", **WIDE), tiny("llama", seed=1, **WIDE)
    with local_stack(old, {"colocated-0": {}}, **ON_GPU) as stack:
        [worker] = stack.ranks["colocated-0"]
        assert worker._serving.executor.runner.num_graphs and worker.weights.pool.num_bytes
        before = stack.complete(PROMPTS[0], logprobs=0)["logprobs"]["token_logprobs"]
        maintain(stack, Residency("host", has_kv_cache=False), AWAKE)
        assert stack.complete(PROMPTS[0], logprobs=0)["logprobs"]["token_logprobs"] == pytest.approx(before, abs=1e-3)
        maintain(stack, Residency("discarded", has_kv_cache=False), AWAKE, folder=new)
        errors, _ = logprob_errors(stack, new, PROMPTS)
        assert errors.mean() < logprob_errors(stack, old, PROMPTS)[0].mean() / 20
        choice = stack.complete(PROMPTS[0], temperature=1, top_k=1, logprobs=0, logprobs_mode="processed_logprobs")
        assert set(choice["logprobs"]["token_logprobs"]) == {0}


@pytest.mark.gpu
def test_a_released_region_goes_back_to_the_gpu():
    from kv_transfer.virtual_memory import GpuRegion

    size = torch.cuda.mem_get_info()[0] // 8  # far more than other tests allocate meanwhile
    region = GpuRegion(size)
    tensor = region.as_tensor().fill_(1)
    before = torch.cuda.mem_get_info()[0]
    region.release()
    assert torch.cuda.mem_get_info()[0] - before > size // 2
    region.restore()
    assert tensor[-9:].fill_(2).sum() == 18


NCCL_SENDER = """
import ctypes, pickle, torch
from disagg.worker.distributed import serve_store
from disagg.worker.trainer_group import UNIQUE_ID_KEY, _Nccl, _UniqueId

store, unique_id = serve_store("127.0.0.1"), _UniqueId()
print(store.port, flush=True)
values = torch.arange(1 << 20, dtype=torch.float32, device="cuda")
assert not ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.byref(unique_id))
store.set(UNIQUE_ID_KEY, pickle.dumps(unique_id))
_Nccl(bytes(unique_id), 0, 2).broadcast(values.view(torch.uint8), 0)
input()
"""
NCCL_RECEIVER = """
import sys
from pathlib import Path
from disagg.checkpoint.sent_tensors import FileLayout, SentTensor
from disagg.worker.trainer_group import TrainerGroup

layout, path = FileLayout([SentTensor(name, "float32", (1 << 19,)) for name in "ab"]), Path(sys.argv[1])
path.write_bytes(bytes(layout.num_bytes))
group = TrainerGroup("nccl", ("127.0.0.1", int(input())), 1, 2)
group.receive(path, layout.header, layout.broadcasts("whole", 1 << 30), 0)
"""


@pytest.mark.gpu
def test_weights_arrive_over_nccl(tmp_path):
    from safetensors.torch import load_file

    def start(name, script, *arguments, **pipes):
        """As separate hosts, the two may share one GPU."""
        env = environment({"NCCL_HOSTID": f"{name}-{os.getpid()}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"})
        return subprocess.Popen([sys.executable, "-c", script, *arguments], env=env, stdin=subprocess.PIPE, **pipes)

    with (
        start("trainer", NCCL_SENDER, stdout=subprocess.PIPE) as sender,
        start("receiver", NCCL_RECEIVER, tmp_path / "received") as receiver,
    ):
        try:
            receiver.communicate(sender.stdout.readline(), timeout=120)
        finally:
            sender.kill()
            receiver.kill()
    assert receiver.returncode == 0
    received = load_file(tmp_path / "received")
    assert torch.cat([received["a"], received["b"]]).equal(torch.arange(1 << 20, dtype=torch.float32))


def test_sleep_frees_the_encoder_cache_and_new_weights_encode_an_image_again(tiny_vision, tmp_path):
    old, chats = tiny_vision("smolvlm"), [(picture(40, 30),)]
    new = shutil.copytree(old, tmp_path / "new")
    tensors = load_file(new / "model.safetensors")
    tensors["model.connector.modality_projection.proj.weight"] *= -1
    save_file(tensors, new / "model.safetensors", {"format": "pt"})
    with local_stack(old, {"colocated-0": {}}) as stack:
        [worker] = stack.ranks["colocated-0"]
        embeddings = worker._serving.executor.runner._encoder.embeddings
        assert_like_transformers(stack, old, chats)
        assert embeddings
        maintain(stack, Residency("host", has_kv_cache=False), AWAKE)
        assert not embeddings
        assert_like_transformers(stack, old, chats)
        maintain(stack, AWAKE, folder=new)
        assert_like_transformers(stack, new, chats)


def test_sleep_frees_the_penalties_tables(tiny):
    with local_stack(tiny("llama"), {"colocated-0": {}}) as stack:
        [worker] = stack.ranks["colocated-0"]
        sampler = worker._serving.executor.runner._sampler
        penalties = dict(repetition_penalty=1.5, frequency_penalty=1)
        before = stack.complete(PROMPTS[0], **penalties)["token_ids"]
        maintain(stack, Residency("host", has_kv_cache=False), AWAKE)
        assert not (sampler._in_prompt.any() or sampler._output_counts.any())  # released pages read as zeros
        assert stack.complete(PROMPTS[0], **penalties)["token_ids"] == before
