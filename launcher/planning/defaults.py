"""The built-in engine's settings for whatever the config leaves open."""

from typing import Literal, cast

from disagg.settings import Dtype, EngineSettings, KVDtype
from launcher.config.schema import DeploymentConfig
from launcher.planning.model import ModelFacts
from topology.inventory import GIB
from topology.wishes import Section

Device = Literal["cuda", "cpu"]


def choose_dtype(config: DeploymentConfig, model: ModelFacts, device: Device) -> Dtype:
    if config.dtype != "auto":
        return config.dtype
    if device == "cpu":
        return "float32"
    return "float16" if (model.config.get("dtype") or model.config.get("torch_dtype")) == "float16" else "bfloat16"


def section_settings(
    config: DeploymentConfig, section: Section, device: Device, dtype: Dtype, max_model_len: int
) -> EngineSettings:
    """All but what depends on where a rank is placed."""
    role, on_gpu = config.role(section), device == "cuda"
    return EngineSettings(
        device=device,
        dtype=dtype,
        kv_cache_dtype=dtype if role.kv_cache_dtype == "auto" else cast(KVDtype, role.kv_cache_dtype),
        max_model_len=max_model_len,
        block_size=role.block_size or 16,
        max_num_seqs=role.max_num_seqs or (256 if on_gpu else 64),
        max_num_batched_tokens=role.max_num_batched_tokens or (16384 if on_gpu else 512),
        kv_cache_bytes=role.kv_cache_memory or (None if on_gpu else GIB),
        tp=role.tp,
        dp=role.dp,
        expert_parallel=config.expert_parallel and role.dp > 1,
        dummy_weights=config.load_format == "dummy",
        enforce_eager=role.enforce_eager,
        prefix_caching=role.prefix_caching,
    )
