"""Chooses between NCCL and gloo for an instance's ranks, and sets NCCL up for ranks that share a GPU."""

import os

from disagg.settings import Collectives
from launcher.config.deployment import SECTIONS, DeploymentConfig, RoleConfig
from launcher.planning.remedies import Fixable
from topology.errors import Refused
from topology.plan import Device, InstancePlan

HOST_ID_VARIABLE = "NCCL_HOSTID"
SOCKETS_ONLY = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


def choose_collectives(role: RoleConfig, instance: InstancePlan) -> Collectives:
    if role.collectives != "auto":
        return role.collectives
    return "nccl" if instance.gpus and not _has_duplicate_gpu(instance) else "gloo"


def check_collectives(config: DeploymentConfig, device: Device) -> None:
    for role in map(config.role, SECTIONS):
        if role.collectives != "nccl":
            continue
        if device == "cpu":
            cause = "--collectives nccl needs GPUs, and this deployment runs on the CPU."
            raise Fixable(cause, [{"collectives": "auto"}], "Leave it out.")
        if config.share_gpus and role.world_size > 1 and HOST_ID_VARIABLE in os.environ | role.env:
            raise Refused(
                f"--collectives nccl with --share-gpus gives each rank its own {HOST_ID_VARIABLE}, but that variable "
                "is already set. Unset it, or use --collectives auto."
            )


def shared_gpu_variables(role: RoleConfig, instance: InstancePlan, rank: int) -> dict[str, str]:
    """Defaults for a rank's environment, which NCCL reads when the rank joins its first communicator.

    NCCL refuses two ranks with the same host id and GPU. With a host id each, they communicate as separate hosts would.
    Within one node, that traffic must use sockets, not an RDMA adapter or a cloud's network plugin.
    """
    if choose_collectives(role, instance) != "nccl" or not _has_duplicate_gpu(instance):
        return {}
    return {HOST_ID_VARIABLE: f"disagg-rank-{rank}"} | (SOCKETS_ONLY if len(instance.nodes) == 1 else {})


def _has_duplicate_gpu(instance: InstancePlan) -> bool:
    """Whether NCCL may see two of the ranks on one GPU. It cannot tell a GPU's MIG slices apart."""
    on_mig_slices = len(instance.ranks) > 1 and any(rank.gpu and rank.gpu.is_mig for rank in instance.ranks)
    return instance.repeats_a_gpu or on_mig_slices
