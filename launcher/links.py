"""Judges a link's measured rate by what its hardware should give. UCX falls back to slow paths without a word."""

from collections.abc import Sequence

from topology.plan import RankPlan

GB = 1e9


def link_warning(ranks: Sequence[RankPlan], rate: float | None) -> str | None:
    """`ranks` are those of both ends."""
    floor, path, cause = _expectation(ranks)
    return f"which is slow for {path}. {cause}" if rate and rate < floor else None


def _expectation(ranks: Sequence[RankPlan]) -> tuple[float, str, str]:
    """Each floor lies well below a healthy link, which may be timed while its neighbours start."""
    gpus = [rank.gpu for rank in ranks if rank.gpu]
    if len({rank.node for rank in ranks}) > 1:
        cause = (
            "UCX is probably using TCP, or a slow interface: set DISAGG_HOST_IP or UCX_NET_DEVICES to the fast one, "
            "and run `disagg doctor` on both nodes to check RDMA."
        )
        return (3 * GB if gpus else 0.05 * GB), "a cluster's network", cause
    if not gpus:
        return 0.05 * GB, "one host's memory", "The cores are probably overloaded, or loopback is throttled."
    if any(gpu.is_mig for gpu in gpus):
        return 3 * GB, "one host", "MIG slices have no CUDA IPC, so KV passes through host memory: use whole GPUs."
    cause = "UCX is probably copying through host memory: let UCX_TLS include cuda_ipc, and check `nvidia-smi topo -m`."
    return 5 * GB, "GPUs on one host", cause
