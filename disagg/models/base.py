"""The base classes of a model family: ModelConfig, which builds the layers, and the Decoder that holds them.

There is no `forward` for the whole model. The runner calls `embed`, each layer and `logits` itself, so that it can do
other work between layers, such as sending KV (see runner/forward.py).
"""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, get_args

from disagg.cache.groups import CacheSpec, SharedKVSpec, StateSpec
from disagg.layers.attention import Attention, GroupedQueryConfig
from disagg.layers.context import BuildContext, Communicator, LayerBatch, Pausing, run_through
from disagg.layers.feed_forward import FeedForward
from disagg.layers.linear import VocabParallelEmbedding
from disagg.layers.lora import LoraShape
from disagg.layers.module import Module, Tensor, WeightLoader
from disagg.layers.norm import RMSNorm
from disagg.layers.quant.config import LOAD_TIME_FP8, Quantization, QuantizedFormat, UnknownScheme, parse_quantization
from disagg.layers.quant.interface import WeightFormat
from disagg.layers.quant.unquantized import UnquantizedFormat
from disagg.layers.rope import RopeConfig, RotaryEmbedding
from disagg.models.vision import TowerWeights, VisionConfig
from disagg.settings import Dtype, EngineSettings
from kv_transfer.layout import ITEM_BYTES
from topology.errors import Refused

if TYPE_CHECKING:
    from disagg.models.drafts.layer import DraftLayer

ConfigJson = dict[str, Any]

MAX_LAYERS = 4096  # guards the planner, which builds every layer, against absurd configs

# The required keys of each RoPE type. Dynamic scaling is treated as the default type: it has an effect only beyond
# max_position_embeddings, and the engine never serves such positions.
ROPE_TYPES = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "mrope": (),  # multimodal RoPE, which equals the default for text-only input
    "proportional": (),
    "yarn": ("factor",),
}


class UnsupportedModel(Refused):
    """The built-in engine cannot run this checkpoint exactly."""


class Checkpoint(NamedTuple):
    model: str  # a folder, or a name on the hub
    revision: str | None = None


@dataclass(frozen=True)
class DraftConfig(ABC):
    """Describes a network that drafts for a model (see drafts/). Its repr is part of the model's fingerprint."""

    checkpoint: Checkpoint | None = field(repr=False)  # None if its tensors are in the model's

    @abstractmethod
    def build(self, model: "Decoder", settings: EngineSettings) -> "Decoder | DraftLayer": ...


class DecoderLayer(Module, ABC):
    attention: Attention
    mlp: FeedForward

    @property
    def input_norm(self) -> RMSNorm | None:
        """The norm of its input, if the layer can take that norm's result from `batch.normed`."""
        return None

    @abstractmethod
    def forward(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden], or only the rows in `batch.output_rows`."""

    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        """`forward` as a generator, for dual-batch overlap. MoE layers yield while EP collectives are in flight."""
        yield from ()
        return self.forward(hidden, batch)


class PausingLayer(DecoderLayer):
    """A layer that supports dual-batch overlap. Subclasses write only `forward_pausing`; `forward` runs it through."""

    def forward(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        return run_through(self.forward_pausing(hidden, batch))

    @abstractmethod
    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]: ...


class Decoder(Module):
    """One pipeline stage, or the whole model without PP. The first stage has the embedding, the last the LM head."""

    draft: "Decoder | DraftLayer | None" = None
    tapped_layers: tuple[int, ...] = ()  # the layers whose inputs `draft` reads

    def __init__(self, context: BuildContext, config: "ModelConfig", layers: list[DecoderLayer]) -> None:
        """`layers` are those of all stages."""
        self.context = replace(context, lora=None)  # a draft layer is built from it, and takes no adapters
        self.config = config
        self.cache_specs: list[CacheSpec] = [layer.attention.cache_spec for layer in layers]
        self.stage_starts = config.stage_starts(context.num_stages)
        self.layer_range = range(*(*self.stage_starts, len(layers))[context.stage : context.stage + 2])
        self.is_first_stage = context.stage == 0
        self.is_last_stage = context.stage == context.num_stages - 1
        self.hidden_shape: tuple[int, ...] = (config.hidden_size,)  # the shape of one token's hidden state

        sizes = (config.vocab_size, config.hidden_size)
        if self.is_first_stage or (self.is_last_stage and config.tie_word_embeddings):
            self.embedding = VocabParallelEmbedding(context, "model.embed_tokens", *sizes)
        self.tower = TowerWeights(config.vision, context.dtype) if config.vision and self.is_first_stage else None
        self.layers = [layers[index] for index in self.layer_range]
        if self.is_last_stage:
            self.norm = config.build_norm(context, "model.norm")
            is_tied = config.tie_word_embeddings
            self.head = self.embedding if is_tied else VocabParallelEmbedding(context, "lm_head", *sizes)

    def attach_draft(self, draft: "Decoder | DraftLayer") -> None:
        """The draft network's caches follow this model's in the cache groups, so they go wherever its KV does."""
        first = len(self.cache_specs)
        self.draft = draft
        if not isinstance(draft, Decoder):
            self.tapped_layers = draft.tapped_layers
            self.cache_specs += draft.cache_specs(self)
            return
        self.cache_specs += [
            SharedKVSpec(first + spec.layer) if isinstance(spec, SharedKVSpec) else spec for spec in draft.cache_specs
        ]

    def modules(self) -> list[Module]:
        """Leaves out the draft network, which may be loaded from another checkpoint."""
        of_draft = set(self.draft.modules() if self.draft else ())
        return [module for module in super().modules() if module not in of_draft]

    def weight_bytes(self) -> int:
        return super().weight_bytes() + (self.draft.weight_bytes() if self.draft else 0)

    def load_own_weights(self, loader: WeightLoader) -> None:
        # Some fine-tunes train a separate lm_head but leave tie_word_embeddings set. Like transformers, use that head.
        config = self.config
        is_tied = self.is_last_stage and config.tie_word_embeddings
        if is_tied and loader.has_differing("lm_head.weight", "model.embed_tokens.weight"):
            self.head = VocabParallelEmbedding(self.context, "lm_head", config.vocab_size, config.hidden_size)
            self.head.load(loader, self.kernels)

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        return self.embedding.embed(token_ids)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocab]"""
        return self.head.gather(self.local_logits(hidden))

    def greedy_tokens(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> argmax token ids [tokens]. TP ranks exchange only their local best, not all logits."""
        return self.head.argmax(self.local_logits(hidden))

    def local_logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, this rank's part of the vocabulary]"""
        return self.head.local_logits(self.norm(hidden))


class ModelConfig(ABC):
    """A parsed config.json. Keep its attributes plain data: engines compare its repr before they transfer KV."""

    DEFAULTS: ClassVar[ConfigJson] = {}  # transformers' defaults for keys that config.json omits
    # Config keys for which we implement only one value. A checkpoint with any other value is rejected.
    FIXED: ClassVar[ConfigJson] = {}
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    decoder_class: ClassVar[type[Decoder]] = Decoder
    # Unless the family sets these, a config with a sliding window or partial RoPE is rejected, not run incorrectly.
    has_windows: ClassVar[bool] = False
    has_partial_rope: ClassVar[bool] = False
    zero_centered_norms: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False  # its activations exceed float16's maximum of 65,504
    draft: DraftConfig | None = None  # see `with_draft`
    vision: VisionConfig | None = None  # set by `parse_config`, if the engine can run the model's tower

    def __init__(self, config: ConfigJson) -> None:
        self.num_layers = int(config["num_hidden_layers"])
        self.hidden_size = int(config["hidden_size"])
        self.num_heads = int(config["num_attention_heads"])
        self.num_kv_heads = int(config.get("num_key_value_heads") or self.num_heads)
        self.head_dim = int(config.get("head_dim") or self.hidden_size // self.num_heads)
        self.intermediate_size = int(config["intermediate_size"])
        self.vocab_size = int(config["vocab_size"])
        self.max_positions = int(config["max_position_embeddings"])
        self.norm_eps = float(config.get("rms_norm_eps", 1e-6))
        self.tie_word_embeddings = bool(config.get("tie_word_embeddings"))
        self.num_experts = 0
        self.has_vision_tower = config.get("vision_config") is not None
        self._refuse_unsupported(config)
        self.quantization = _parse_quantization(config)

        self.layer_types = list(config.get("layer_types") or self.default_layer_types(config))
        if len(self.layer_types) < self.num_layers or not set(self.layer_types) <= set(self.LAYER_TYPES):
            raise UnsupportedModel(f"its layer_types must give each layer one of: {', '.join(self.LAYER_TYPES)}")
        del self.layer_types[self.num_layers :]

        self.rope = parse_rope(config, self.head_dim)
        if self.rope.dim != self.head_dim and not self.has_partial_rope:
            raise UnsupportedModel("it rotates only a part of each head (partial_rotary_factor)")
        if self.rope.rope_type == "yarn":
            stretched = int(self.rope.original_max_position_embeddings * self.rope.factor)
            self.max_positions = max(self.max_positions, stretched)
        if dual_chunks := config.get("dual_chunk_attention_config"):  # equals plain attention within the first chunk
            self.max_positions = min(self.max_positions, int(dual_chunks["chunk_size"] - dual_chunks["local_size"]))

        # Qwen enables its window with use_sliding_window. Families that set `has_windows` ignore that key.
        is_windowed = self.has_windows or config.get("use_sliding_window", True)
        window = int(config.get("sliding_window") or 0) if is_windowed else 0
        self.window = window if window < self.max_positions else 0
        if self.window and not self.has_windows:
            raise UnsupportedModel("it uses sliding-window attention")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def with_draft(self, draft: DraftConfig) -> "ModelConfig":
        changed = copy(self)
        changed.draft = draft
        return changed

    def without_vision(self) -> "ModelConfig":
        changed = copy(self)
        vars(changed).pop("vision", None)
        return changed

    def check_draft_tp(self, tp: int) -> None:
        """For the config of --draft-model, which shares the model's TP group."""
        if self.num_heads % tp or (self.num_kv_heads % tp and tp % self.num_kv_heads):
            raise Refused(
                f"TP {tp} does not divide the {self.num_heads} heads and {self.num_kv_heads} KV heads of "
                "--draft-model. Choose another TP size or another draft model."
            )

    @abstractmethod
    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer: ...

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return ["sliding_attention" if self.has_windows else "full_attention"] * self.num_layers

    def layer_window(self, index: int) -> int:
        """The layer's sliding window size, or 0 for full attention."""
        return self.window if self.layer_types[index] == "sliding_attention" else 0

    def layer_rope(self, index: int) -> RopeConfig | None:
        return self.rope

    def can_start_stage(self, index: int) -> bool:
        """Whether a pipeline stage can start at this layer: it and later ones need only the hidden states."""
        return True

    @property
    def max_stages(self) -> int:
        return 1 + sum(map(self.can_start_stage, range(1, self.num_layers)))

    def stage_starts(self, num_stages: int) -> tuple[int, ...]:
        """The first layer of each pipeline stage. The stages are as even as the model allows."""
        if num_stages > self.max_stages:
            raise Refused(f"This model has at most {self.max_stages} pipeline stages. Lower --prefill-pp.")
        cuts = list(filter(self.can_start_stage, range(1, self.num_layers)))
        starts = [0]
        for num_left in range(num_stages - 1, 0, -1):
            even_cut = starts[-1] + (self.num_layers - starts[-1]) / (num_left + 1)
            choices = [cut for cut in cuts[: len(cuts) - num_left + 1] if cut > starts[-1]]
            # A tie goes to the later cut, as the last stage also runs the head.
            starts.append(min((abs(cut - even_cut), -cut, cut) for cut in choices)[-1])
        return tuple(starts)

    def extra_working_bytes(self, settings: EngineSettings) -> int:
        """For the planner: the activation memory that the largest batch needs in addition to the MLP's."""
        return 0

    def image_working_bytes(self, settings: EngineSettings) -> int:
        """The memory to keep free for the vision tower's activations and the encoder cache."""
        numbers = self.vision.shape.working_numbers(settings.max_model_len, self.hidden_size) if self.vision else 0
        return numbers * ITEM_BYTES[settings.dtype]

    def build_norm(self, context: BuildContext, name: str) -> RMSNorm:
        return RMSNorm(context, name, self.hidden_size, self.norm_eps, self.zero_centered_norms)

    def build(self, settings: EngineSettings, tp: Communicator, ep: Communicator, stage: int = 0) -> Decoder:
        """One rank's shard of the model, with no weights loaded yet."""
        if self.overflows_float16 and settings.dtype == "float16":
            raise Refused("This model's activations overflow float16. Use --dtype bfloat16.")
        lora = LoraShape(settings.max_loras, settings.max_lora_rank, settings.dtype) if settings.max_loras else None
        context = BuildContext(settings.dtype, self._weight_format(settings), tp, ep, stage, settings.pp, lora)
        ropes = [self.layer_rope(index) for index in range(self.num_layers)]
        tables = {rope: RotaryEmbedding(rope, settings.max_model_len) if rope else None for rope in ropes}
        layers = [self.build_layer(context, index, tables[rope]) for index, rope in enumerate(ropes)]
        model = self.decoder_class(context, self, layers)
        if self.draft:
            if settings.pp > 1:
                raise Refused("With --prefill-pp, only --speculate ngram works. Leave one of them out.")
            model.attach_draft(self.draft.build(model, settings))
        has_state = any(isinstance(spec, StateSpec) for spec in model.cache_specs)
        if settings.speculate and has_state and (settings.pp > 1 or settings.dual_batch_overlap):
            flag = "--prefill-pp" if settings.pp > 1 else "--dual-batch-overlap"
            raise Refused(f"--speculate does not work with {flag} on Gated DeltaNet layers. Leave one of them out.")
        return model

    def grouped_query_config(self, config: ConfigJson) -> GroupedQueryConfig:
        """The attention config of Llama, which most families start from and adjust."""
        bias = bool(config.get("attention_bias"))
        return GroupedQueryConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            softmax_scale=self.head_dim**-0.5,
            qkv_bias=bias,
            output_bias=bias,
        )

    def _weight_format(self, settings: EngineSettings) -> WeightFormat:
        unquantized = UnquantizedFormat(settings.dtype)
        if not self.quantization:
            return QuantizedFormat(LOAD_TIME_FP8, unquantized) if settings.quantization else unquantized
        if settings.quantization and any(scheme.kind != "fp8" for _, scheme in self.quantization.targets):
            raise Refused(
                "--quantization fp8 needs a 16-bit checkpoint, and this one has 4 bits. Leave the option out."
            )
        return QuantizedFormat(self.quantization, unquantized)

    def _refuse_unsupported(self, config: ConfigJson) -> None:
        if config.get("hidden_act", "silu") != "silu":
            raise UnsupportedModel(f"its activation is {config['hidden_act']!r}, not silu")
        if not config.get("is_causal", True):
            raise UnsupportedModel("its attention is bidirectional (is_causal)")
        if config.get("mlp_bias"):
            raise UnsupportedModel("its MLP has biases (mlp_bias)")
        for key, supported in self.FIXED.items():
            if config.get(key) not in (None, supported):
                raise UnsupportedModel(f"its {key} is {config[key]!r}, not {supported!r}")
        if self.num_layers > MAX_LAYERS:
            raise UnsupportedModel(f"it has {self.num_layers} layers, and the limit is {MAX_LAYERS}")


def _parse_quantization(config: ConfigJson) -> Quantization | None:
    if not config.get("quantization_config"):
        return None
    dtype = str(config.get("dtype") or config.get("torch_dtype"))
    try:
        return parse_quantization(config["quantization_config"], dtype if dtype in get_args(Dtype) else "float32")
    except UnknownScheme as scheme:
        raise UnsupportedModel(f"its weights are quantized {scheme}") from None


def repeating_layer_types(num_layers: int, usual_type: str, period: int) -> list[str]:
    """The last layer of each period has full attention."""
    return [usual_type if (index + 1) % period else "full_attention" for index in range(num_layers)]


def parse_rope(config: ConfigJson, head_dim: int) -> RopeConfig:
    """Reads RoPE from rope_theta and rope_scaling (older checkpoints), or from rope_parameters (newer ones).

    Users add rope_scaling for long contexts, so a config may have both. It then overrides only the scaling.
    """
    parameters = config.get("rope_parameters") or {}
    given = config.get("rope_scaling") or parameters
    if any(isinstance(value, dict) for value in given.values()):
        raise UnsupportedModel("its RoPE differs by the type of layer (rope_parameters)")
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": parameters.get("rope_theta") or config.get("rope_theta", 1e4),
        "original_max_position_embeddings": config["max_position_embeddings"],
        "partial_rotary_factor": parameters.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1,
    }
    rope |= {key: value for key, value in given.items() if value is not None}
    if rope["rope_type"] not in ROPE_TYPES:
        raise UnsupportedModel(f"its RoPE scaling is {rope['rope_type']!r}; supported: {', '.join(ROPE_TYPES)}")
    for key in ("rope_theta", "partial_rotary_factor", *ROPE_TYPES[rope["rope_type"]]):
        rope[key] = float(rope[key])
    trained_length = "original_max_position_embeddings"
    rope[trained_length] = int(config.get(trained_length) or rope[trained_length])  # a top-level value takes precedence
    rope["mrope_section"] = ()  # only a family that takes images sets it
    rope["dim"] = head_dim if rope["rope_type"] == "proportional" else int(head_dim * rope["partial_rotary_factor"])
    return RopeConfig(**{field.name: rope[field.name] for field in fields(RopeConfig) if field.name in rope})
