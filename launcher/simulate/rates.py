"""A device's speed, as the few rates from which step times are predicted: built in, or from a cost file."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from launcher.config.parsing import NonEmptyStr, PositiveNumber, Schema, Size, read_mapping
from topology.inventory import MIB

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class DeviceRates(Schema):
    """The content of a cost file. Every rate is one that kernels reach, not the data sheet's."""

    version: Annotated[int, Field(ge=1, le=1)] = 1
    name: NonEmptyStr
    device: Literal["cuda", "cpu"]
    memory: Size | None = None  # of a GPU

    weight_bytes_per_second: PositiveNumber
    repack_bytes_per_second: PositiveNumber | None = None  # a CPU's GEMM first copies its weights into tiles
    flops: PositiveNumber  # of GEMMs with 16-bit activations, or in float32 on a CPU
    fp8_flops: PositiveNumber
    kv_bytes_per_second: PositiveNumber
    attention_flops: PositiveNumber
    activation_bytes_per_second: PositiveNumber  # for norms, RoPE, activations and sampling

    step_seconds: Seconds  # of each step, whatever it computes
    kernel_seconds: Seconds  # for each layer's each weight: its launch, and the small kernels around it
    sequence_seconds: Seconds  # for each sequence in each layer
    launch_seconds: Seconds = 0  # of a GPU's host, to prepare a step and replay its graph
    launch_sequence_seconds: Seconds = 0  # the same for each decoding sequence
    eager_kernel_seconds: Seconds = 0  # the same for each kernel of a step that has no graph
    request_seconds: Seconds  # of HTTP, the router and the engine's messages, before the first token
    request_token_seconds: Seconds = 0  # the same for each prompt token: its JSON, and its block's hash

    link_bytes_per_second: PositiveNumber  # within an NVLink island, for KV and collectives
    network_bytes_per_second: PositiveNumber  # for each rank, between islands or nodes
    host_bytes_per_second: PositiveNumber  # to and from the host cache
    disk_bytes_per_second: PositiveNumber = 5e9  # of a node's disk cache; one NVMe drive by default
    collective_seconds: Seconds  # the latency of a collective of two ranks; eight take 2.4 times as long


H100 = DeviceRates(
    name="h100",
    device="cuda",
    memory=81_559 * MIB,
    weight_bytes_per_second=3.0e12,
    flops=680e12,
    fp8_flops=1200e12,
    kv_bytes_per_second=2.9e12,
    attention_flops=590e12,
    activation_bytes_per_second=2.5e12,
    step_seconds=50e-6,
    kernel_seconds=2e-6,
    sequence_seconds=0,
    launch_seconds=1.1e-3,
    launch_sequence_seconds=7e-6,
    eager_kernel_seconds=65e-6,
    request_seconds=2.4e-3,  # these two depend on the host: they were measured on a virtual AMD EPYC
    request_token_seconds=0.27e-6,
    link_bytes_per_second=350e9,
    network_bytes_per_second=45e9,
    host_bytes_per_second=45e9,
    collective_seconds=6.8e-6,
)
# Where the calibration of a CPU starts. Its links are NIXL and gloo between two processes of one host.
CPU_GUESS = DeviceRates(
    name="CPU",
    device="cpu",
    weight_bytes_per_second=10e9,
    repack_bytes_per_second=5e9,
    flops=60e9,
    fp8_flops=30e9,
    kv_bytes_per_second=3e9,
    attention_flops=30e9,
    activation_bytes_per_second=5e9,
    step_seconds=1e-3,
    kernel_seconds=50e-6,
    sequence_seconds=50e-6,
    request_seconds=H100.request_seconds,
    request_token_seconds=H100.request_token_seconds,
    link_bytes_per_second=2e9,
    network_bytes_per_second=1e9,
    host_bytes_per_second=5e9,
    collective_seconds=300e-6,
)


def _like_h100(
    name: str, memory_mib: int, bandwidth: float, flops: float, fp8_flops: float, link: float
) -> DeviceRates:
    """Takes the ratios of the GPU's data sheet to the H100's, and assumes that kernels are as efficient."""
    ratios = dict.fromkeys(("weight_bytes_per_second", "kv_bytes_per_second", "activation_bytes_per_second"), bandwidth)
    ratios |= dict(flops=flops, attention_flops=flops, fp8_flops=fp8_flops, link_bytes_per_second=link)
    scaled = {field: getattr(H100, field) * ratio for field, ratio in ratios.items()}
    return H100.model_copy(update={"name": name, "memory": memory_mib * MIB, **scaled})


# All are SXM boards. The A100 has no fp8 GEMMs, so its fp8 weights are expanded to 16 bits.
GPU_TYPES = {
    "a100": _like_h100("a100", 81_920, 2.04 / 3.35, 312 / 989, 312 / 989 * H100.flops / H100.fp8_flops, 600 / 900),
    "h100": H100,
    "h200": _like_h100("h200", 143_771, 4.8 / 3.35, 1, 1, 1),
    "b200": _like_h100("b200", 183_359, 8.0 / 3.35, 2250 / 989, 4500 / 1979, 1800 / 900),
}


def read_costs(path: Path) -> DeviceRates:
    return DeviceRates.from_data(read_mapping(path), path)
