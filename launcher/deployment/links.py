"""Judges a link's measured rate by what its hardware should give. UCX falls back to slow paths without a word."""

from launcher.text import format_rate
from topology.plan import InstancePlan

GB = 1e9


def link_warning(source: InstancePlan, target: InstancePlan, rate: float | None) -> str | None:
    floor, path, cause = _expectation(source, target)
    if rate is None or rate >= floor:
        return None
    return f"KV moves from {source.name} to {target.name} at {format_rate(rate)}, which is slow for {path}. {cause}"


def _expectation(source: InstancePlan, target: InstancePlan) -> tuple[float, str, str]:
    """Each floor lies well below a healthy link, which is timed while its neighbours start."""
    gpus = [rank.gpu for rank in (*source.ranks, *target.ranks) if rank.gpu]
    if len({*source.nodes, *target.nodes}) > 1:
        cause = (
            "UCX is probably using TCP, or a slow interface: set DISAGG_HOST_IP or UCX_NET_DEVICES to the fast one, "
            "and run `disagg doctor` on both nodes to check RDMA."
        )
        return (3 * GB if gpus else 0.1 * GB), "a cluster's network", cause
    if not gpus:
        return 0.05 * GB, "one host's memory", "The cores are probably overloaded, or loopback is throttled."
    if any(gpu.is_mig for gpu in gpus):
        return 3 * GB, "one host", "MIG slices have no CUDA IPC, so KV passes through host memory: use whole GPUs."
    cause = (
        "UCX is probably copying through host memory: let UCX_TLS include cuda_ipc, check `nvidia-smi topo -p2p w`, "
        "and run `disagg doctor`."
    )
    return 5 * GB, "GPUs on one host", cause
