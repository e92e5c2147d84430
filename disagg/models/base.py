"""What every family has: a config that builds its layers, and a decoder around them.

There is no `forward` for the whole model. The runner calls `embed`, then each layer, then `logits`, and may pause
between any two (see runner/forward.py).
"""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any, ClassVar, get_args

from disagg.cache.groups import CacheSpec, StateSpec
from disagg.layers.attention import Attention, GroupedQueryConfig
from disagg.layers.context import BuildContext, Communicator, LayerBatch, Pausing, run_through
from disagg.layers.feed_forward import FeedForward
from disagg.layers.linear import VocabParallelEmbedding
from disagg.layers.module import Module, Tensor, WeightLoader
from disagg.layers.norm import RMSNorm
from disagg.layers.quant.config import LOAD_TIME_FP8, Quantization, QuantizedFormat, UnknownScheme, parse_quantization
from disagg.layers.quant.interface import WeightFormat
from disagg.layers.quant.unquantized import UnquantizedFormat
from disagg.layers.rope import RopeConfig, RotaryEmbedding
from disagg.settings import Dtype, EngineSettings
from topology.errors import Refused

ConfigJson = dict[str, Any]

MAX_LAYERS = 4096  # far more than any model has; the planner builds every layer

# The keys that each kind of RoPE scaling must have. Dynamic scaling acts only past max_position_embeddings, which
# the engine never serves.
ROPE_TYPES = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "mrope": (),  # images get positions in several dimensions, but for text this is the default
    "proportional": (),
    "yarn": ("factor",),
}


class UnsupportedModel(Refused):
    """The built-in engine cannot run this checkpoint exactly."""


class DecoderLayer(Module, ABC):
    attention: Attention
    mlp: FeedForward

    @abstractmethod
    def forward(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden], or only the rows in `batch.output_rows`."""

    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        """The same, for dual-batch overlap. A layer with experts pauses where its `mlp` does."""
        yield from ()
        return self.forward(hidden, batch)


class PausingLayer(DecoderLayer):
    """A layer that pauses while its experts' tokens travel. Its equations are written once, in `forward_pausing`."""

    def forward(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        return run_through(self.forward_pausing(hidden, batch))

    @abstractmethod
    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]: ...


class Decoder(Module):
    """One pipeline stage, which is usually the whole model. Only the first can embed, and only the last has a head."""

    def __init__(self, context: BuildContext, config: "ModelConfig", layers: list[DecoderLayer]) -> None:
        """`layers` are those of all stages."""
        self.context = context
        self.config = config
        self.cache_specs: list[CacheSpec] = [layer.attention.cache_spec for layer in layers]
        self.stage_starts = config.stage_starts(context.num_stages)
        self.layer_range = range(*(*self.stage_starts, len(layers))[context.stage : context.stage + 2])
        self.is_first_stage = context.stage == 0
        self.is_last_stage = context.stage == context.num_stages - 1
        self.hidden_shape: tuple[int, ...] = (config.hidden_size,)  # of one token, between layers

        sizes = (config.vocab_size, config.hidden_size)
        if self.is_first_stage or (self.is_last_stage and config.tie_word_embeddings):
            self.embedding = VocabParallelEmbedding(context, "model.embed_tokens", *sizes)
        self.layers = [layers[index] for index in self.layer_range]
        if self.is_last_stage:
            self.norm = config.build_norm(context, "model.norm")
            is_tied = config.tie_word_embeddings
            self.head = self.embedding if is_tied else VocabParallelEmbedding(context, "lm_head", *sizes)

    def load_own_weights(self, loader: WeightLoader) -> None:
        # Some fine-tunes train a head of their own, and keep the base model's config. transformers then uses that head.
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
        """[tokens, hidden] -> the best token for each, [tokens]. TP ranks exchange only their own best."""
        return self.head.argmax(self.local_logits(hidden))

    def local_logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, this rank's part of the vocabulary]"""
        return self.head.local_logits(self.norm(hidden))


class ModelConfig(ABC):
    """Its attributes must be plain data, such as numbers and dataclasses: engines compare its repr when they link."""

    DEFAULTS: ClassVar[ConfigJson] = {}  # what transformers assumes for this family, where config.json is silent
    # Keys that this family's publisher or vLLM reads, each with the one value that we implement. Others are refused.
    FIXED: ClassVar[ConfigJson] = {}
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    decoder_class: ClassVar[type[Decoder]] = Decoder
    # A config.json that asks for one of these two is refused unless the family has it, as transformers would differ.
    has_windows: ClassVar[bool] = False
    has_partial_rope: ClassVar[bool] = False
    zero_centered_norms: ClassVar[bool] = False
    overflows_float16: ClassVar[bool] = False  # its published weights give activations past 65,504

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
        self.has_vision_tower = "vision_config" in config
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
        if dual_chunks := config.get("dual_chunk_attention_config"):  # within its first chunk, it is plain attention
            self.max_positions = min(self.max_positions, int(dual_chunks["chunk_size"] - dual_chunks["local_size"]))

        # use_sliding_window is Qwen's switch. The families that have windows here ignore it.
        is_windowed = self.has_windows or config.get("use_sliding_window", True)
        window = int(config.get("sliding_window") or 0) if is_windowed else 0
        self.window = window if window < self.max_positions else 0
        if self.window and not self.has_windows:
            raise UnsupportedModel("it uses sliding-window attention")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    @abstractmethod
    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer: ...

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return ["sliding_attention" if self.has_windows else "full_attention"] * self.num_layers

    def layer_window(self, index: int) -> int:
        """0 if the layer sees every earlier token."""
        return self.window if self.layer_types[index] == "sliding_attention" else 0

    def layer_rope(self, index: int) -> RopeConfig | None:
        return self.rope

    def can_start_stage(self, index: int) -> bool:
        """Whether the layers from this one on need nothing of the earlier ones but the hidden states."""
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
        """What the largest step needs beyond the activations of its widest MLP, for the planner."""
        return 0

    def build_norm(self, context: BuildContext, name: str) -> RMSNorm:
        return RMSNorm(context, name, self.hidden_size, self.norm_eps, self.zero_centered_norms)

    def build(self, settings: EngineSettings, tp: Communicator, ep: Communicator, stage: int = 0) -> Decoder:
        """One rank's shard of the model, with no weights loaded yet."""
        if self.overflows_float16 and settings.dtype == "float16":
            raise Refused("This model's activations overflow float16. Use --dtype bfloat16.")
        context = BuildContext(settings.dtype, self._weight_format(settings), tp, ep, stage, settings.pp)
        ropes = [self.layer_rope(index) for index in range(self.num_layers)]
        tables = {rope: RotaryEmbedding(rope, settings.max_model_len) if rope else None for rope in ropes}
        layers = [self.build_layer(context, index, tables[rope]) for index, rope in enumerate(ropes)]
        model = self.decoder_class(context, self, layers)
        if settings.speculate and any(isinstance(spec, StateSpec) for spec in model.cache_specs):
            raise Refused(
                "--speculate does not work with this model's Gated DeltaNet layers, whose state cannot go back."
            )
        return model

    def grouped_query_config(self, config: ConfigJson) -> GroupedQueryConfig:
        """Llama's attention, which most families vary a little."""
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
    """Older checkpoints have rope_theta and rope_scaling. Newer ones have everything in rope_parameters.

    Model cards say to add a rope_scaling for long contexts, so a config may have both. It replaces only the scaling.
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
    rope[trained_length] = int(config.get(trained_length) or rope[trained_length])  # the outer one wins
    rope["dim"] = head_dim if rope["rope_type"] == "proportional" else int(head_dim * rope["partial_rotary_factor"])
    return RopeConfig(**{field.name: rope[field.name] for field in fields(RopeConfig) if field.name in rope})
