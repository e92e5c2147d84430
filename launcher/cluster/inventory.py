"""A Ray cluster's hardware, less the GPUs that other jobs hold."""

from collections.abc import Mapping
from dataclasses import replace

import ray
from ray.exceptions import RayError

from launcher.cluster.connection import connected
from launcher.cluster.nodes import ClusterNode, cluster_nodes
from launcher.cluster.reservation import Reservation, is_named
from topology.errors import Refused
from topology.inventory import Gpu, GpuId, Inventory, Node


def cluster_inventory(address: str) -> Inventory:
    with connected(address):
        nodes = cluster_nodes()
        reservation = Reservation(nodes)
        inventory = survey(nodes, reservation)
        reservation.keep_only(())
        return inventory


def survey(nodes: Mapping[str, ClusterNode], reservation: Reservation) -> Inventory:
    """Leaves every free GPU reserved, so that none is taken between the plan and the launch."""
    asked = {name: node.agent.hardware.remote() for name, node in nodes.items()}
    found: dict[str, Node] = {}
    for name, answer in asked.items():
        try:
            found[name] = ray.get(answer)
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise Refused(f"Cannot inspect node {name}: {reason}. Every node needs this version of disagg.") from None
    reservation.take_free()
    return Inventory(
        tuple(
            replace(node, name=name, gpus=tuple(_describe(node, gpu_id) for gpu_id in reservation.held(name)))
            for name, node in found.items()
        )
    )


def _describe(node: Node, ray_id: GpuId) -> Gpu:
    """Ray may have been told of GPUs that NVML does not list."""
    return next((gpu for gpu in node.gpus if is_named(gpu, ray_id)), Gpu(ray_id))
