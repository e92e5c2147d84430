"""Chooses the address and the devices over which a rank meets its peers."""

from collections.abc import Mapping
from pathlib import Path

import psutil

from topology.errors import Refused

OVERRIDE = "DISAGG_HOST_IP"


def choose_network(node_address: str | None, environ: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The address, and the variables that `environ` lacks. With no `node_address`, all stays on loopback."""
    if node_address is None:
        host, interface, devices = "127.0.0.1", "lo", ["lo"]
    else:
        host = environ.get(OVERRIDE) or node_address
        interface = _interface_of(host)
        devices = [*rdma_ports(), interface]
    wanted = {"UCX_NET_DEVICES": ",".join(devices), "NCCL_SOCKET_IFNAME": interface, "GLOO_SOCKET_IFNAME": interface}
    return host, {name: value for name, value in wanted.items() if name not in environ}


def rdma_ports() -> list[str]:
    """As UCX names them."""
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return [f"{port.parent.parent.name}:{port.name}" for port in ports if ": ACTIVE" in (port / "state").read_text()]


def _interface_of(host: str) -> str:
    owners = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}
    if host not in owners:
        known = ", ".join(address for address in owners if "." in address)
        raise Refused(
            f"No interface of this node has the address {host}. Set {OVERRIDE} to one of {known} before `ray start`."
        )
    return owners[host]
