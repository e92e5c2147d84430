"""What planning reads from a model's config.json, and the parallel sizes that this rules out."""

from dataclasses import dataclass, field, replace

from disagg.cache.groups import AttentionSpec, CacheSpec, CompositeSpec, StateSpec
from disagg.checkpoint.hub import ModelUnavailable, read_config
from disagg.layers.context import Communicator
from disagg.models import ARCHITECTURES, parse_config
from disagg.models.base import ConfigJson, ModelConfig, UnsupportedModel
from disagg.settings import EngineSettings
from launcher.config.deployment import SECTIONS, DeploymentConfig
from launcher.planning.tensors import meta_model
from launcher.text import first_sentence
from topology.errors import Refused

# What a layer caches does not depend on these.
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


@dataclass(frozen=True)
class ModelInfo:
    """Any model, including one that only vLLM runs."""

    hf_config: ConfigJson = field(default_factory=dict)  # config.json; empty if there is no model to read
    spec: ModelConfig | None = None  # if the built-in engine can run it
    unsupported: str | None = None  # why the built-in engine cannot
    text_defaults: ConfigJson = field(default_factory=dict)  # what transformers assumes where config.json is silent
    cache_specs: tuple[CacheSpec, ...] = ()  # of each layer, if the built-in engine knows the family, quantized or not

    @property
    def architecture(self) -> str:
        names = self.hf_config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def text_config(self) -> ConfigJson:
        """A multimodal config nests its language model's."""
        nested = (self.hf_config.get(key) for key in ("text_config", "language_config", "llm_config"))
        own = next((section for section in nested if isinstance(section, dict)), {})
        return self.text_defaults | self.hf_config | own

    def find_size(self, *keys: str) -> int | None:
        """The first of these keys that holds a positive integer."""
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
            return 1  # latent attention caches one vector for all heads
        return self.find_size("num_key_value_heads") or self.num_heads

    @property
    def head_dim(self) -> int:
        """The widest, if layers differ. 0 if unknown."""
        if self.spec:
            key_dims = [each.dim for each in self.cache_specs if isinstance(each, AttentionSpec) and each.parts == 2]
            return max([self.spec.head_dim, *key_dims])
        hidden_size = self.find_size("hidden_size", "n_embd") or 0
        return self.find_size("head_dim") or (hidden_size // self.num_heads if self.num_heads else 0)

    @property
    def valid_tps(self) -> tuple[int, ...]:
        """Query heads and recurrent heads must split evenly over the ranks. KV heads may also be replicated evenly."""
        split = {self.num_heads, *(each.num_heads for each in self.cache_specs if isinstance(each, StateSpec))}
        kv = {each.num_heads for each in self.cache_specs if isinstance(each, AttentionSpec)} or {self.num_kv_heads}
        divisors = [tp for tp in range(1, self.num_heads + 1) if all(heads % tp == 0 for heads in split)]
        return tuple(tp for tp in divisors if all(heads % tp == 0 or tp % heads == 0 for heads in kv))


def inspect_model(config: DeploymentConfig, *, optional: bool) -> tuple[ModelInfo, list[str]]:
    """Reads config.json and no weights. If the model is `optional`, a missing one gives a note instead of an error."""
    model = config.model
    if model is None:
        if not optional:
            raise Refused("No model: give --model a Hugging Face name or a folder, or set `model` in the config.")
        return ModelInfo(), ["No --model, so this plan has not been checked against a model's heads and size."]
    try:
        hf_config = read_config(model, config.revision)
    except ModelUnavailable as error:
        if not optional:
            raise
        return ModelInfo(), [f"{error} This plan has not been checked against the model's heads and size."]
    try:
        spec = parse_config(hf_config)
        return ModelInfo(hf_config, spec, cache_specs=_cache_specs(spec, model)), []
    except UnsupportedModel as reason:
        return _describe_for_vllm(ModelInfo(hf_config, unsupported=str(reason)), model), []


def _describe_for_vllm(info: ModelInfo, name: str) -> ModelInfo:
    """Adds what the built-in engine knows of the model's family, or else what transformers does."""
    if info.architecture not in ARCHITECTURES:
        built = meta_model(info.hf_config)
        return replace(info, text_defaults=built.text_config if built else {})
    info = replace(info, text_defaults=ARCHITECTURES[info.architecture].DEFAULTS)
    try:
        unquantized = parse_config(info.hf_config | {"quantization_config": None})
        return replace(info, cache_specs=_cache_specs(unquantized, name))
    except UnsupportedModel:
        return info


def _cache_specs(spec: ModelConfig, name: str) -> tuple[CacheSpec, ...]:
    """Raises UnsupportedModel if the layers cannot be built even on one rank."""
    sizes = (spec.num_layers, spec.hidden_size, spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.vocab_size)
    if min(*sizes, spec.max_positions) < 1:
        raise Refused(f"The config.json of {name} gives a size that is not positive. Check --model.")
    one_rank = Communicator(0, 1)
    try:
        specs = spec.build(ANY_SETTINGS, one_rank, one_rank).cache_specs
    except Refused as refusal:
        raise UnsupportedModel(first_sentence(str(refusal))) from None
    # vLLM lays out sparse attention's caches in ways of its own, so ours say nothing of its sizes.
    return tuple(each for each in specs if not isinstance(each, CompositeSpec))


def check_parallelism(config: DeploymentConfig, model: ModelInfo) -> None:
    for section in SECTIONS:
        role = config.role(section)
        if model.num_heads and role.instances and role.tp not in model.valid_tps:
            raise Refused(
                f"--{section}-tp {role.tp} does not fit {config.model}, which has {model.num_heads} attention heads "
                f"and {model.num_kv_heads} KV heads. TP can be {', '.join(map(str, model.valid_tps))}."
            )
    num_layers = model.find_size("num_hidden_layers")
    if num_layers and config.prefill.pp > num_layers:
        raise Refused(f"--prefill-pp {config.prefill.pp} exceeds the {num_layers} layers of {config.model}; lower it.")
    if config.expert_parallel and model.spec:
        if not model.spec.num_experts:
            raise Refused(
                f"--expert-parallel needs a mixture of experts, and {config.model} is dense. "
                "Leave it out: --prefill-dp or --decode-dp alone runs independent replicas."
            )
        num_experts = model.spec.num_experts
        for section in SECTIONS:
            dp = config.role(section).dp
            if dp > num_experts:
                raise Refused(f"--{section}-dp {dp} exceeds the {num_experts} experts; use at most {num_experts}.")
