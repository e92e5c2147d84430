"""What planning knows of the model, and the layouts that the model rules out."""

from dataclasses import dataclass, field

from disagg.checkpoint.families import read_spec
from disagg.checkpoint.hub import ModelUnavailable, read_config
from disagg.checkpoint.spec import Config, ModelSpec, UnsupportedModel
from launcher.config.schema import SECTIONS, DeploymentConfig
from topology.errors import Refused


@dataclass(frozen=True)
class ModelFacts:
    config: Config = field(default_factory=dict)  # empty if there is no model to read
    spec: ModelSpec | None = None
    unsupported: str | None = None  # why the built-in engine cannot run it

    def number(self, *keys: str) -> int | None:
        """From any architecture's config.json; a multimodal one nests its language model's."""
        for section in (self.config.get("text_config"), self.config.get("language_config"), self.config):
            for key in keys:
                if isinstance(section, dict) and isinstance(value := section.get(key), int) and value > 0:
                    return value
        return None

    @property
    def max_positions(self) -> int | None:
        return self.spec.max_positions if self.spec else self.number("max_position_embeddings", "n_positions")

    @property
    def heads(self) -> tuple[int, int] | None:
        """Query heads and KV heads."""
        if self.spec:
            return self.spec.heads, self.spec.kv_heads
        heads = self.number("num_attention_heads", "n_head")
        kv_heads = 1 if self.number("kv_lora_rank") else self.number("num_key_value_heads")
        return (heads, kv_heads or heads) if heads else None

    @property
    def valid_tps(self) -> tuple[int, ...]:
        heads, kv_heads = self.heads or (0, 0)
        return tuple(tp for tp in range(1, heads + 1) if heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0))


def inspect_model(model: str | None, *, optional: bool) -> tuple[ModelFacts, list[str]]:
    """The facts, and notes. Reads config.json and no weights."""
    if model is None:
        if not optional:
            raise Refused("No model: give --model a Hugging Face name or a folder, or set `model` in the config.")
        return ModelFacts(), ["No --model, so this plan has not been checked against a model's heads and size."]
    try:
        config = read_config(model)
    except ModelUnavailable as error:
        if not optional:
            raise
        return ModelFacts(), [f"{error} This plan has not been checked against the model's heads and size."]
    try:
        spec = read_spec(config)
    except UnsupportedModel as reason:
        return ModelFacts(config, unsupported=str(reason)), []
    if min(spec.layers, spec.hidden, spec.heads, spec.kv_heads, spec.head_dim, spec.vocab, spec.max_positions) < 1:
        raise Refused(f"The config.json of {model} gives a size that is not positive. Check --model.")
    return ModelFacts(config, spec), []


def check_model(config: DeploymentConfig, model: ModelFacts) -> None:
    for section in SECTIONS:
        role = config.role(section)
        if model.heads and role.instances and role.tp not in model.valid_tps:
            raise Refused(
                f"--{section}-tp {role.tp} does not fit {config.model}, which has {model.heads[0]} attention heads and "
                f"{model.heads[1]} KV heads. TP can be {', '.join(map(str, model.valid_tps))}."
            )
    if (layers := model.number("num_hidden_layers")) and config.prefill.pp > layers:
        raise Refused(f"--prefill-pp {config.prefill.pp} exceeds the {layers} layers of {config.model}; lower it.")
    if config.expert_parallel and model.spec:
        if model.spec.experts is None:
            raise Refused(
                f"--expert-parallel needs a mixture of experts, and {config.model} is dense. "
                "Leave it out: --decode-dp alone runs independent replicas."
            )
        if config.decode.dp > (experts := model.spec.experts.count):
            raise Refused(f"--decode-dp {config.decode.dp} exceeds the {experts} experts; use at most {experts}.")
