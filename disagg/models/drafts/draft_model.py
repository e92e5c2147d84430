"""`--speculate draft`: any smaller model with the same tokenizer."""

from dataclasses import dataclass, replace

from disagg.cache.groups import StateSpec
from disagg.layers.context import Communicator
from disagg.models.base import Decoder, DraftConfig, ModelConfig
from disagg.settings import EngineSettings
from topology.errors import Refused


@dataclass(frozen=True)
class DraftModelConfig(DraftConfig):
    config: ModelConfig

    def build(self, model: Decoder, settings: EngineSettings) -> Decoder:
        self.config.check_draft_tp(model.context.tp.size)
        config = self.config.without_vision()  # it drafts from an image's placeholder tokens
        draft = config.build(replace(settings, quantization=None, max_loras=0), model.context.tp, Communicator())
        if any(isinstance(spec, StateSpec) for spec in draft.cache_specs):
            raise Refused("--draft-model cannot have Gated DeltaNet layers. Try the model's own --speculate mtp.")
        return draft
