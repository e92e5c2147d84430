"""The network between ranks: which interfaces they use, and whether a link is as fast as its hardware allows."""

import ipaddress
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from topology.errors import Refused
from topology.plan import RankPlan

HOST_IP_VARIABLE = "DISAGG_HOST_IP"
GB = 1e9
# NCCL assumes that each CUDA graph buffer it registers is one allocation, which torch's expandable_segments breaks.
NCCL_DEFAULTS = {"NCCL_GRAPH_REGISTER": "0"}


def choose_network(node_address: str | None, environ: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Returns the address to listen on, and the variables that point UCX, NCCL and gloo at its interface.

    Variables that `environ` already sets are left out. With no `node_address`, everything stays on loopback.
    """
    if node_address is None:
        host = "127.0.0.1"
        interface = "lo"
        ucx_devices = [interface]
    else:
        host = environ.get(HOST_IP_VARIABLE) or node_address
        interface = _interface_of(host)
        ucx_devices = [*rdma_ports(), interface]
    variables = {
        "UCX_NET_DEVICES": ",".join(ucx_devices),
        "UCX_TLS": "^sysv",  # UCX makes System V segments readable by the user's group, unlike its POSIX ones
        "NCCL_SOCKET_IFNAME": interface,
        "GLOO_SOCKET_IFNAME": interface,
    }
    return host, {name: value for name, value in variables.items() if name not in environ}


def rdma_ports() -> list[str]:
    """This host's active RDMA ports, as UCX names them: `mlx5_0:1`."""
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return [f"{port.parent.parent.name}:{port.name}" for port in ports if ": ACTIVE" in (port / "state").read_text()]


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def is_loopback(host: str) -> bool:
    """A name other than localhost is not looked up, since a plan may be for another machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _interface_of(host: str) -> str:
    interfaces = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}
    if host not in interfaces:
        known = ", ".join(address for address in interfaces if "." in address)
        raise Refused(
            f"No interface of this node has the address {host}. "
            f"Set {HOST_IP_VARIABLE} to one of {known} before `ray start`."
        )
    return interfaces[host]


def link_warning(ranks: Sequence[RankPlan], bytes_per_second: float | None) -> str | None:
    """Says why a link is probably slow, since UCX falls back to slow paths silently. `ranks` are those of both ends.

    Each threshold is well below a healthy link's rate, because a link may be timed while other instances load.
    """
    gpus = [rank.gpu for rank in ranks if rank.gpu]
    if len({rank.node for rank in ranks}) > 1:
        threshold = 3 * GB if gpus else 0.05 * GB
        path = "a cluster's network"
        cause = (
            "UCX is probably using TCP, or a slow interface: set DISAGG_HOST_IP or UCX_NET_DEVICES to the fast one, "
            "and run `disagg doctor` on both nodes to check RDMA."
        )
    elif not gpus:
        threshold = 0.05 * GB
        path = "one host's memory"
        cause = "The cores are probably overloaded, or loopback is throttled."
    elif any(gpu.is_mig for gpu in gpus):
        threshold = 3 * GB
        path = "one host"
        cause = "MIG slices have no CUDA IPC, so KV passes through host memory: use whole GPUs."
    else:
        threshold = 5 * GB
        path = "GPUs on one host"
        cause = "KV probably passes through host memory: let UCX_TLS include cuda_ipc, and check `nvidia-smi topo -m`."
    if bytes_per_second and bytes_per_second < threshold:
        return f"which is slow for {path}. {cause}"
    return None
