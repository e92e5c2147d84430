"""Drafts from an EAGLE or MTP layer (see models/drafts/layer.py)."""

from dataclasses import replace

from torch import Tensor

from disagg.layers.context import LayerBatch
from disagg.models.base import Decoder
from disagg.models.drafts.layer import DraftLayer
from disagg.runner.batch import Batch, BatchLayout
from disagg.runner.drafters.network import NetworkDrafter
from disagg.runner.forward import EagerForward, LayerCache, layer_batch


class LayerDrafter(NetworkDrafter):
    """A draft's KV and hidden state are the layer's own guesses. The step that verifies it overwrites both."""

    def __init__(self, model: Decoder, caches: list[list[LayerCache]], layout: BatchLayout) -> None:
        super().__init__(model, caches, layout)
        assert isinstance(model.draft, DraftLayer)
        self._layer = model.draft
        self._hidden_group, hidden_cache = caches[1][0]
        self._hidden_states = hidden_cache.values[:, 0].transpose(0, 1)  # [slots, parts, dim]
        self.reads_last_layer = not self._layer.tapped_layers

    def next_tokens(self, batch: Batch) -> Tensor:
        earlier = self._earlier_hidden(batch)
        hidden, local_logits = self._layer.forward(self._model, earlier, self._layer_batch(batch, earlier))
        self._store_hidden(batch, hidden)
        return self._layer.greedy_tokens(self._model, local_logits)

    def write_kv(self, batch: Batch, forward: EagerForward) -> None:
        tapped = [forward.tapped[index] for index in self._layer.tapped_layers] or [forward.hidden]
        self._store_hidden(batch, self._layer.first_hidden(self._model, tapped))
        earlier = self._earlier_hidden(batch)
        x = self._layer.attention_input(self._model, batch.inputs.token_ids, earlier)
        self._layer.attention.write_cache(x, self._layer_batch(batch, earlier))

    def _layer_batch(self, batch: Batch, hidden: Tensor) -> LayerBatch:
        attention = [replace(metadata, first_key=1) for metadata in batch.attention]
        own = replace(batch, attention=attention, dp_max_tokens=0)
        return layer_batch(own, self._layer.attention.cache_spec, self._caches[0], hidden)

    def _store_hidden(self, batch: Batch, hidden: Tensor) -> None:
        slots = batch.slot_mappings[self._hidden_group]
        self._hidden_states.index_put_((slots,), hidden.reshape(len(slots), *self._hidden_states.shape[1:]))

    def _earlier_hidden(self, batch: Batch) -> Tensor:
        """The hidden state of the token before each row, [tokens, *hidden_shape]."""
        metadata = batch.attention[self._hidden_group]
        slots = batch.inputs.positions - 1
        table = (metadata.block_tables, metadata.block_size)
        self._model.kernels.find_slots(slots, slots, batch.inputs.table_offsets, *table, None)
        return self._hidden_states.index_select(0, slots).reshape(len(slots), *self._model.hidden_shape)
