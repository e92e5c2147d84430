"""The cluster's nodes, by the names that plans use."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from launcher.cluster.agent import NodeAgent


@dataclass(frozen=True)
class ClusterNode:
    name: str
    id: str
    address: str
    gpu_count: int

    @property
    def placement(self) -> dict[str, Any]:
        """Ray's options for an actor that runs here and reserves nothing."""
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}

    @cached_property
    def agent(self) -> Any:
        """Started at first use."""
        options = {"max_restarts": -1, "max_task_retries": 3, "enable_task_events": False}
        return ray.remote(NodeAgent).options(**self.placement, **options).remote()


def cluster_nodes() -> dict[str, ClusterNode]:
    """This process's node comes first."""
    own = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: (node["NodeID"] != own, node["NodeManagerAddress"], node["NodeID"]))
    keys = ("NodeManagerHostname", "NodeManagerAddress", "NodeID")
    name = next(key for key in keys if len({node[key] for node in nodes}) == len(nodes))
    return {
        node[name]: ClusterNode(
            node[name], node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("GPU", 0))
        )
        for node in nodes
    }
