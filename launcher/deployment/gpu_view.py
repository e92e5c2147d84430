"""Which GPUs a rank's process sees, and which of them is its own."""

from topology.inventory import Inventory
from topology.plan import RankPlan


def gpu_view(rank: RankPlan, inventory: Inventory) -> tuple[str, str]:
    """CUDA_VISIBLE_DEVICES and the torch device.

    NCCL and CUDA IPC need the peers' GPUs visible, and scaling may put a peer on any GPU of the inventory.
    Its own comes first, so that a library that touches the default device touches no other.
    """
    if rank.gpu is None:
        return "", "cpu"
    node = next(node for node in inventory.nodes if node.name == rank.node)
    peers = [] if rank.gpu.is_mig else [gpu for gpu in node.gpus if gpu.id != rank.gpu.id and not gpu.is_mig]
    return ",".join(str(gpu.uuid or gpu.id) for gpu in (rank.gpu, *peers)), "cuda:0"
