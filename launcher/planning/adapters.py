"""Plans for LoRA: reads the adapters, sizes the slots for them, and refuses one that the model cannot apply exactly."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from disagg.checkpoint.adapter import CONFIG, WEIGHTS, Adapter, check_adapter, read_adapter
from disagg.checkpoint.hub import download_adapter
from disagg.layers.context import Communicator
from disagg.layers.lora import loras_of
from disagg.models.base import ModelConfig
from disagg.settings import Dtype, EngineSettings
from launcher.config.deployment import DeploymentConfig
from launcher.config.lora import LORA_RANKS
from topology.errors import Refused

DEFAULT_SLOTS = 8


def read_adapters(paths: Mapping[str, str]) -> dict[str, Adapter]:
    adapters = {}
    for name, path in paths.items():
        with _naming(name):
            adapters[name] = read_adapter(download_adapter(path, CONFIG, WEIGHTS))
    return adapters


def with_lora_defaults(config: DeploymentConfig, adapters: Mapping[str, Adapter]) -> DeploymentConfig:
    """The defaults become explicit options, so that later changes of the adapters restart nothing."""
    if not (adapters or config.max_loras or config.max_lora_rank):
        return config
    largest = max((adapter.rank for adapter in adapters.values()), default=0)
    rank = config.max_lora_rank or next((rank for rank in LORA_RANKS if rank >= largest), LORA_RANKS[-1])
    return config.model_copy(update={"max_loras": config.max_loras or DEFAULT_SLOTS, "max_lora_rank": rank})


def check_adapters(config: DeploymentConfig, adapters: Mapping[str, Adapter], spec: ModelConfig, dtype: Dtype) -> None:
    """`config` has its LoRA defaults."""
    assert config.max_lora_rank
    shapes = adaptable_shapes(spec, dtype)
    for name, adapter in adapters.items():
        with _naming(name):
            if name == (config.served_model_name or config.model):
                raise Refused("that is the model's own name.")
            check_adapter(adapter, config.model or "", shapes, dtype)
            if adapter.rank > config.max_lora_rank:
                is_possible = adapter.rank <= LORA_RANKS[-1]
                limit = f"--max-lora-rank is {config.max_lora_rank}" if is_possible else f"{LORA_RANKS[-1]} is the most"
                raise Refused(f"its rank is {adapter.rank}, and {limit}.")


def adaptable_shapes(spec: ModelConfig, dtype: Dtype) -> dict[str, tuple[int, ...]]:
    """The whole shape of each matrix that takes adapters, by its module's name."""
    settings = EngineSettings(
        "cpu", dtype, dtype, max_model_len=1, block_size=1, max_num_seqs=1, max_num_batched_tokens=1,
        kv_cache_bytes=None, max_loras=1,
    )  # fmt: skip
    loras = loras_of(spec.build(settings, Communicator(), Communicator()))
    return {matrix.name: matrix.stored_shape for lora in loras for matrix in lora.matrices}


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"The adapter {name!r} cannot be served: {error}") from None
