"""What planning reads from a model's config.json and the headers of its weights."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from disagg.cache.groups import AttentionSpec, CacheSpec, CompositeSpec, StateSpec
from disagg.checkpoint.headers import Mismatch, StoredTensors
from disagg.checkpoint.hub import ModelUnavailable, find_folder, read_config
from disagg.checkpoint.overrides import apply_overrides, complete_overrides, text_config_key
from disagg.layers.context import Communicator
from disagg.layers.module import WantedTensor
from disagg.models import ARCHITECTURES, parse_config
from disagg.models.base import ConfigJson, Decoder, ModelConfig, UnsupportedModel
from disagg.models.vision import TowerWeights
from disagg.settings import EngineSettings
from launcher.config.deployment import DeploymentConfig
from launcher.planning.checkpoint import with_stored_expert_dtype, with_stored_floats
from launcher.planning.tensors import Headers, NoHeaders, meta_model, read_headers
from launcher.planning.tokenizer import TokenizerInfo, inspect_tokenizer
from launcher.text import first_sentence
from topology.errors import Refused

# Timeouts for fetching safetensors headers from the hub. `disagg plan` must be quick, while a launch can wait.
PLAN_HUB_SECONDS, LAUNCH_HUB_SECONDS = 6, 60
RECURRENT_LAYER = re.compile(r"linear_attention|linear_attn|mamba|ssm_|conv_L_cache|hybrid_override_pattern")
# Placeholder settings for building a model only to inspect it. Cache specs do not depend on them.
ANY_SETTINGS = EngineSettings(
    "cpu",
    "float32",
    "float32",
    max_model_len=1,
    block_size=1,
    max_num_seqs=1,
    max_num_batched_tokens=1,
    kv_cache_bytes=None,
)


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What is known about a model, including one that only vLLM can run."""

    hf_config: ConfigJson = field(default_factory=dict)  # config.json with overrides; empty if there is no model
    spec: ModelConfig | None = None  # if the built-in engine can run it
    unsupported: str | None = None  # why the built-in engine cannot
    text_defaults: ConfigJson = field(default_factory=dict)  # defaults for the keys that config.json omits
    cache_specs: tuple[CacheSpec, ...] = ()  # per layer, if the built-in engine knows the model family
    unquantized: ModelConfig | None = None  # the language model without quantization, if the family is known
    overrides: ConfigJson = field(default_factory=dict)  # --hf-overrides merged with --rope-scaling
    headers: Headers = field(default_factory=dict)  # safetensors headers; empty if they cannot be read
    no_headers: str | None = None  # why the headers cannot be read
    mismatch: str | None = None  # how the checkpoint's tensors differ from those that the built-in engine expects
    no_images: str | None = None  # why the built-in engine would serve a vision model for text only
    tokenizer: TokenizerInfo = field(default_factory=TokenizerInfo)

    @property
    def architecture(self) -> str:
        names = self.hf_config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def text_config(self) -> ConfigJson:
        """The language model's config, which a multimodal config.json nests under a key such as `text_config`."""
        key = text_config_key(self.hf_config)
        return self.text_defaults | self.hf_config | (self.hf_config[key] if key else {})

    @property
    def quantization_config(self) -> ConfigJson:
        stated = self.hf_config.get("quantization_config") or self.text_config.get("quantization_config")
        return stated if isinstance(stated, dict) else {}

    @property
    def has_experts(self) -> bool:
        if self.unquantized:
            return self.unquantized.num_experts > 0
        return bool(self.find_size("num_experts", "num_local_experts", "n_routed_experts"))

    @property
    def has_recurrent_state(self) -> bool:
        if self.unquantized:
            return any(isinstance(each, StateSpec) for each in self.cache_specs)
        text = self.text_config
        return bool(RECURRENT_LAYER.search(str([*text, text.get("layer_types"), text.get("layers_block_type")])))

    def find_size(self, *keys: str) -> int | None:
        """The value of the first of these keys that holds a positive integer."""
        values = map(self.text_config.get, keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    @property
    def max_positions(self) -> int | None:
        return self.spec.max_positions if self.spec else self.find_size("max_position_embeddings", "n_positions")

    @property
    def num_heads(self) -> int:
        """0 if unknown."""
        if self.spec:
            return self.spec.num_heads
        return self.find_size("num_attention_heads", "n_head") or 0

    @property
    def num_kv_heads(self) -> int:
        if self.spec:
            return self.spec.num_kv_heads
        if self.find_size("kv_lora_rank"):
            return 1  # MLA caches one latent vector for all heads
        return self.find_size("num_key_value_heads") or self.num_heads

    @property
    def head_dim(self) -> int:
        """The largest head size of any layer. 0 if unknown."""
        if self.spec:
            key_dims = [each.dim for each in self.cache_specs if isinstance(each, AttentionSpec) and each.parts == 2]
            return max([self.spec.head_dim, *key_dims])
        hidden_size = self.find_size("hidden_size", "n_embd") or 0
        return self.find_size("head_dim") or (hidden_size // self.num_heads if self.num_heads else 0)

    @property
    def valid_tps(self) -> tuple[int, ...]:
        """The TP sizes that divide the query and recurrent heads, and that divide or evenly replicate the KV heads."""
        split = {self.num_heads, *(each.num_heads for each in self.cache_specs if isinstance(each, StateSpec))}
        kv = {each.num_heads for each in self.cache_specs if isinstance(each, AttentionSpec)} or {self.num_kv_heads}
        divisors = [tp for tp in range(1, self.num_heads + 1) if all(heads % tp == 0 for heads in split)]
        return tuple(tp for tp in divisors if all(heads % tp == 0 or tp % heads == 0 for heads in kv))


def inspect_model(config: DeploymentConfig, *, optional: bool) -> tuple[ModelInfo, list[str]]:
    """Reads the config, tokenizer and tensor headers. If `optional`, a missing model gives a note, not an error."""
    model = config.model
    if model is None:
        if not optional:
            raise Refused("No model: give --model a Hugging Face name or a folder, or set `model` in the config.")
        return ModelInfo(), ["No --model, so this plan has not been checked against a model's heads and size."]
    try:
        published = read_config(model, config.revision)
    except ModelUnavailable as error:
        if not optional:
            raise
        return ModelInfo(), [f"{error} This plan has not been checked against the model's heads and size."]
    overrides = complete_overrides(published, config.hf_overrides or {}, config.rope_scaling)
    info = ModelInfo(apply_overrides(published, overrides), overrides=overrides)
    folder = find_folder(model, config.revision)
    assert folder
    try:
        info = replace(info, headers=read_headers(model, folder, PLAN_HUB_SECONDS if optional else LAUNCH_HUB_SECONDS))
    except NoHeaders as reason:
        info = replace(info, no_headers=str(reason))
    info = replace(info, tokenizer=inspect_tokenizer(folder))
    try:
        info = _describe_for_native(info, model)
    except UnsupportedModel as reason:
        info = replace(info, unsupported=str(reason))
    return _describe_for_vllm(info, model), _shadowed_overrides(published, overrides)


def _describe_for_native(info: ModelInfo, name: str) -> ModelInfo:
    """Adds the built-in engine's view of the model. Raises UnsupportedModel if that engine cannot run it."""
    stored = StoredTensors(info.headers)
    info = replace(info, hf_config=with_stored_expert_dtype(info.hf_config, stored))
    spec = parse_config(info.hf_config)
    _check_sizes(spec, name)
    if spec.has_vision_tower and not spec.vision:
        info = replace(info, no_images="it does not run this model's vision tower")
    elif spec.vision and info.headers:
        try:
            stored.check(TowerWeights(spec.vision, ANY_SETTINGS.dtype).wanted_tensors())
        except Mismatch as mismatch:  # a fine-tune may have dropped the tower, or quantized it
            info = replace(info, no_images=f"it cannot load the vision tower ({first_sentence(str(mismatch))})")
            spec = spec.without_vision()
    if info.headers:
        spec = with_stored_floats(spec, wanted_tensors(spec), stored)
        try:
            stored.check(wanted_tensors(spec))
        except Mismatch as mismatch:
            info = replace(info, mismatch=str(mismatch))
    return replace(info, spec=spec, cache_specs=_cache_specs(spec))


def _describe_for_vllm(info: ModelInfo, name: str) -> ModelInfo:
    """Adds what is needed to size the model for vLLM: from our own model code if possible, or else transformers."""
    if info.spec and not info.spec.quantization:
        return replace(info, unquantized=info.spec)
    config = info.hf_config
    if info.architecture not in ARCHITECTURES and (key := text_config_key(config)):
        config = config[key]  # an unknown multimodal wrapper may hold a language model that we know
    family = ARCHITECTURES.get(ModelInfo(config).architecture)
    if family is None:
        built = meta_model(info.hf_config)
        return replace(info, text_defaults=built.text_config if built else {})
    info = replace(info, text_defaults=family.DEFAULTS)
    cleared = {"quantization_config": None}
    try:
        spec = parse_config(apply_overrides(config, cleared | {"text_config": cleared}))
        _check_sizes(spec, name)
        return replace(info, unquantized=spec, cache_specs=info.cache_specs or _cache_specs(spec))
    except UnsupportedModel:
        return info


def _shadowed_overrides(published: ConfigJson, overrides: ConfigJson) -> list[str]:
    key = text_config_key(published)
    if key is None:
        return []
    shadowed = {name: value for name, value in overrides.items() if name in published[key] and name not in published}
    if not shadowed:
        return []
    return [
        f"--hf-overrides does not change the language model's {', '.join(shadowed)}, which is in {key}. "
        f"To change that, write {json.dumps({key: shadowed})}."
    ]


def _check_sizes(spec: ModelConfig, name: str) -> None:
    sizes = (spec.num_layers, spec.hidden_size, spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.vocab_size)
    if min(*sizes, spec.max_positions) < 1:
        raise Refused(f"The config.json of {name} gives a size that is not positive. Check --model and --hf-overrides.")


@lru_cache(maxsize=4)
def _on_one_rank(spec: ModelConfig) -> Decoder:
    """Builds the model at TP 1, without weights. Raises UnsupportedModel if even that fails."""
    one_rank = Communicator(0, 1)
    try:
        return spec.build(ANY_SETTINGS, one_rank, one_rank)
    except Refused as refusal:
        raise UnsupportedModel(first_sentence(str(refusal))) from None


@lru_cache(maxsize=1)
def wanted_tensors(spec: ModelConfig) -> list[WantedTensor]:
    return list(_on_one_rank(spec).wanted_tensors())


def _cache_specs(spec: ModelConfig) -> tuple[CacheSpec, ...]:
    # Skip sparse attention's caches: vLLM lays them out differently, so our specs would not predict its sizes.
    return tuple(each for each in _on_one_rank(spec).cache_specs if not isinstance(each, CompositeSpec))
