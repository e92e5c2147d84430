"""Runs step plans on one rank. On a GPU it only launches work, and never waits for it.

A step has three stages: `prepare`, then `step.forward.advance()` until it is finished, then `sample`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import cast

import torch
from msgspec import structs

from disagg.cache.groups import CacheGroups
from disagg.images import Image
from disagg.kernels.interface import DenseRule, QueryShape
from disagg.layers.attention import Attention, PagedAttention
from disagg.layers.quant.interface import LinearMethod
from disagg.models.base import Decoder
from disagg.protocol import SamplingParams
from disagg.runner.adapters import Adapters
from disagg.runner.batch import STATE_CHANGE_INTS, Batch, BatchBuilder, BatchLayout, BatchShape
from disagg.runner.drafters.draft_layer import LayerDrafter
from disagg.runner.drafters.draft_model import ModelDrafter
from disagg.runner.drafters.network import NetworkDrafter
from disagg.runner.drafters.ngram import NgramDrafter
from disagg.runner.dual_batch import DualBatchBuilder, split_shape
from disagg.runner.forward import (
    CapturedPass,
    DualBatchForward,
    EagerForward,
    Forward,
    GraphForward,
    LayerCache,
    capture_graphs,
    decode_shapes,
    launch_bound_tokens,
    mixed_shapes,
    prefill_shapes,
    sharing_shapes,
)
from disagg.runner.key_splits import Splitter
from disagg.runner.outputs import SAMPLES_AT_ONCE, Step, StepOutputs
from disagg.runner.request_state import RequestStates, to_device
from disagg.runner.rollback import StateRollback, forget_kept_inputs
from disagg.runner.sampler import PendingResult, Sampler, to_host
from disagg.runner.speculation import Drafter, apply_leads
from disagg.runner.vision.encoder import AfterEncoding, ImageEncoder
from disagg.runner.vision.inputs import ImageForward, ImageRows, find_image_rows, with_image_attention
from disagg.runner.vision.mrope import RopeShifts
from disagg.scheduler.graph_limits import LAUNCH_BOUND_TOKENS, max_lockstep_decodes, max_lockstep_tokens
from disagg.scheduler.plan import (
    MAX_DRAFT_ROWS,
    MAX_DRAFTS,
    Chunk,
    ImagePlan,
    ImageUse,
    NewSequence,
    StepPlan,
    TokenMasks,
)
from disagg.settings import EngineSettings
from kv_transfer.codec import DeviceEvent
from kv_transfer.tensor import TORCH_DTYPES, Allocator, KVTensor

PINNED_SIZES = [1 << power for power in range(2, 23)] * 4  # pinned buffers for the copies of steps in flight
EVERY_SAMPLING_FEATURE = SamplingParams(
    1,
    temperature=1,
    top_p=0.5,
    min_tokens=1,
    stop_tokens=(0,),
    repetition_penalty=2,
    allowed_token_ids=(0,),
    logprobs=1,
)
# Together with EVERY_SAMPLING_FEATURE, these compile every variant of the sampling kernels.
OTHER_SAMPLING_VARIANTS = (
    SamplingParams(1, temperature=1),
    SamplingParams(1, temperature=1, top_p=0.5),
    SamplingParams(1, repetition_penalty=2),
)
DUMMY_ADAPTER = "dummy"  # whatever the first slot holds


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        groups: CacheGroups,
        num_blocks: int,
        settings: EngineSettings,
        device: torch.device,
        kv_allocator: Allocator | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self._adapters = adapters
        self._model = model
        self._settings = settings
        self._device = device
        self.groups = groups
        self.num_blocks = num_blocks
        self.vocab_size = model.config.vocab_size
        self.first_layer = model.layer_range.start
        self.in_lockstep = model.context.ep.size > 1

        self.caches = [
            KVTensor.allocate(group.layout, (size + 1) * group.block_slots, device, kv_allocator)  # block 0 is padding
            for group, size in zip(groups, groups.pool_sizes(num_blocks), strict=True)
        ]
        layouts = [group.layout for group in groups]
        num_layers = len(model.cache_specs) if model.draft else len(model.layers)
        self._layer_caches = [
            [LayerCache(group, self.caches[group][layouts[group].index_in_cache(index)]) for group, index in own]
            for own in (groups.cache_locations[self.first_layer :][:num_layers])
        ]

        self._states = RequestStates(settings, groups.block_sizes, device)
        self._sampler = Sampler(model.kernels, settings, self.vocab_size, device, kv_allocator)
        kinds = self._attention_kinds()
        tile_tokens = min((model.kernels.tile_tokens(shape, cache) for shape, cache, _ in kinds), default=1 << 30)
        decode_splits, prefill_splits = (
            max((model.kernels.target_splits(shape, cache, decode) for shape, cache, _ in kinds), default=1)
            for decode in (True, False)
        )
        max_parts = max((model.kernels.max_decode_parts(shape, cache) for shape, cache, _ in kinds), default=1)
        decodes = Splitter.for_decodes(decode_splits, max_parts)
        self._vision = vision = model.config.vision
        self.tower_shape = vision.shape if vision else None
        self._encoder = ImageEncoder(model, vision, device) if vision and model.tower else None
        rope_shifts = RopeShifts(self._states, vision.shape) if vision and vision.has_mrope else None
        self._layout = BatchLayout(self._states, tile_tokens, decodes, prefill_splits, rope_shifts=rope_shifts)
        if settings.speculate:
            sizes = [model.kernels.tile_tokens(shape, cache, decode=True) for shape, cache, _ in kinds]
            self._layout = replace(self._layout, decode_tokens=min([*sizes, 1 + MAX_DRAFTS]))
        self._network: NetworkDrafter | None = None
        if model.draft:
            network_class = ModelDrafter if isinstance(model.draft, Decoder) else LayerDrafter
            self._network = network_class(model, self._layer_caches[len(model.layers) :], self._layout)
        assert self._network or settings.speculate in (None, "ngram"), "the model lacks its draft network"
        self._drafter: Drafter | None = self._network if settings.speculate else None
        if settings.speculate == "ngram":
            self._drafter = NgramDrafter(self._states, settings, device)
        forget_kept_inputs(model)
        self._rollback = None
        if settings.speculate and groups.has_state:
            max_rows = min(self._decode_shapes[-1].num_tokens, MAX_DRAFT_ROWS)
            self._rollback = StateRollback(model, self._layer_caches, self._layout, max_rows)
        self._outputs = StepOutputs(model, self._states, self._sampler, self._drafter)
        self._graphs: list[CapturedPass] = []
        self._max_mixed_tokens = LAUNCH_BOUND_TOKENS
        if {len(cache.values) for _, cache, _ in kinds} == {2}:  # MLA's long chunks are far slower in a graph
            in_fp8 = any(isinstance(each, LinearMethod) and each.kind == "fp8" for each in model.layers[0].modules())
            self._max_mixed_tokens = launch_bound_tokens(model.config.hidden_size, settings.tp, in_fp8)

    # A step

    def prepare(self, plan: StepPlan) -> Step:
        """Updates the sequences' state, drafts, and puts the step's inputs on the device."""
        # State changes are copied with the batch, and the forward pass applies them. A separate copy would delay a
        # request's first two tokens, and on a shared GPU would cost a time slice.
        changes = self._states.update(plan)
        has_leads = self._drafter is not None and any(chunk.max_lead for chunk in plan.chunks)
        if changes and (len(changes) > STATE_CHANGE_INTS or plan.num_drafts or has_leads):
            self._states.update_device(to_device(torch.tensor(changes, dtype=torch.int32), self._device))
            changes = []
        for new in plan.new_sequences:
            self._sampler.add(self._states[new.id])
            if new.adapter:
                self._states[new.id].adapter_slot = self._take_adapter_slot(new.adapter)
            if self._drafter:
                self._drafter.add(self._states[new.id])
        for chunk in plan.chunks:
            if chunk.accepted_tokens:
                self._take_tokens_from_last_stage(chunk)
        if self._layout.rope_shifts:
            self._layout.rope_shifts.update(plan)
        drafts = self._draft(plan)
        forward = self._prepare_forward(plan, changes)
        if plan.images and self._encoder:
            forward = AfterEncoding(self._encoder.run(plan.images), forward)
        if has_leads:
            apply_leads(forward.batch, self._states)
        if self._rollback and plan.num_drafts:
            self._rollback.hold_states(forward.batch)
        return Step(plan, forward, drafts, has_leads)

    def _take_adapter_slot(self, digest: str) -> int:
        if digest == DUMMY_ADAPTER:
            return 1
        assert self._adapters
        return self._adapters.take_slot(digest, self._states.adapter_slots())

    def _take_tokens_from_last_stage(self, chunk: Chunk) -> None:
        state = self._states[chunk.id]
        self._sampler.count_outputs(state, chunk.accepted_tokens)
        if self._drafter:
            first = chunk.end - len(chunk.accepted_tokens)
            rows = [(state.index, *each) for each in enumerate(chunk.accepted_tokens, first)]
            self._drafter.on_tokens(*to_device(torch.tensor(rows, dtype=torch.int32), self._device).T)

    def _draft(self, plan: StepPlan) -> PendingResult:
        """Launches the drafter. If a grammar needs the drafts, also starts to copy them to the host."""
        pending = PendingResult()
        if self._drafter and plan.num_drafts:
            self._drafter.propose(plan)
            if plan.needs_masks:
                indices = to_device(torch.tensor([self._states[chunk.id].index for chunk in plan.chunks]), self._device)
                pending.sampled_ids = [chunk.id for chunk in plan.chunks for _ in range(plan.num_drafts)]
                pending.token_ids = to_host(self._states.drafts[indices, : plan.num_drafts].flatten())
                self._record_event(pending)
        return pending

    def _prepare_forward(self, plan: StepPlan, changes: list[int]) -> Forward:
        chunks = plan.chunks_with_drafts
        images = find_image_rows(plan, self._states) if plan.images else []
        may_be_dense = bool(images) or not self._suits_mixed_graph(plan)
        builder = BatchBuilder(self._layout, chunks, may_be_dense, plan.shared_prefixes)
        needs_all_rows = any(chunk.num_prompt_logprobs for chunk in plan.chunks)
        graph = None if needs_all_rows or images else self._find_graph(plan, builder)
        if graph.shape.halves if graph else plan.dp_half_tokens:
            builder = DualBatchBuilder(self._layout, chunks, plan.shared_prefixes)
        if graph:
            return GraphForward(graph, torch.from_numpy(builder.pack(graph.shape, changes)))
        shape = builder.shape
        buffer = to_device(torch.from_numpy(builder.pack(shape, changes)), self._device)
        trim_last_layer = shape.has_prompts and self._model.is_last_stage and not (needs_all_rows or plan.dp_max_tokens)
        batch = builder.view(buffer, shape, trim_last_layer, plan.dp_half_tokens or plan.dp_max_tokens)
        if images and self._vision:
            batch = with_image_attention(batch, images, self._vision)
        return self._start_forward(batch, images)

    def sample(self, step: Step, masks: TokenMasks | None = None) -> PendingResult:
        """Runs the head on a finished forward pass, samples, and starts to copy the results to the host."""
        if not self._model.is_last_stage:
            return PendingResult()
        pending = self._outputs.compute(step, masks or TokenMasks())
        if self._rollback and step.plan.num_drafts:
            self._rollback.commit(step.forward.batch, step.plan.num_tokens)
        self._record_event(pending)
        return pending

    def _record_event(self, pending: PendingResult) -> None:
        if self._device.type == "cuda":
            pending.copied = cast(DeviceEvent, torch.cuda.current_stream().record_event())

    def run(self, plan: StepPlan, masks: TokenMasks | None = None) -> PendingResult:
        """Runs a whole step without pausing between layers."""
        step = self.prepare(plan)
        while not step.forward.finished:
            step.forward.advance()
        return self.sample(step, masks)

    def clear_images(self) -> None:
        if self._encoder:
            self._encoder.clear()

    def _suits_mixed_graph(self, plan: StepPlan) -> bool:
        """Whether to prefer a mixed graph to dense attention, which runs eagerly and wins only with a long context."""
        if plan.dp_max_tokens:
            return self._find_lockstep_graph(plan) is not None
        if not self._graphs or plan.num_tokens > self._max_mixed_tokens:
            return False
        prompts = [(chunk.start, chunk.num_tokens) for chunk in plan.chunks if chunk.num_tokens > 1]
        keys = sum(chunk.start for chunk in plan.chunks if chunk.num_tokens == 1) if prompts else 0
        has_context = any(chunk.start for chunk in plan.chunks)
        return has_context and not any(self._layout.dense.beats_graph(*each, keys) for each in prompts)

    def _find_graph(self, plan: StepPlan, builder: BatchBuilder) -> CapturedPass | None:
        """The smallest graph that the step fits in."""
        if plan.dp_max_tokens:
            return self._find_lockstep_graph(plan)
        needed = builder.shape
        if builder.dense_prefills and not needed.one_dense_prefill:
            return None
        return next((graph for graph in self._graphs if graph.shape.holds(needed)), None)

    def _find_lockstep_graph(self, plan: StepPlan) -> CapturedPass | None:
        """NCCL needs every rank to replay the same graph, or none to. So this reads only what the ranks agreed on."""
        if not plan.dp_all_decode and plan.dp_max_decodes is None:
            return None
        needed = BatchShape(plan.dp_max_tokens, plan.dp_max_decodes or 0, shares_prefixes=plan.dp_shares_prefixes)
        graphs = (graph for graph in self._graphs if graph.shape.has_prompts != plan.dp_all_decode)
        return next((graph for graph in graphs if graph.shape.holds(needed)), None)

    def _start_forward(self, batch: Batch, images: Sequence[ImageRows] = ()) -> Forward:
        forward_class: Callable[..., EagerForward] = DualBatchForward if batch.halves else EagerForward
        if images and self._encoder:
            forward_class = partial(ImageForward, images=images, embeddings=self._encoder.embeddings)
        if not self._network:
            return forward_class(self._model, self._layer_caches, self._states, batch)
        own = replace(batch, last_layer_attention=None) if self._network.reads_last_layer else batch
        return self._network.follow(batch, forward_class(self._model, self._layer_caches, self._states, own))

    # Start-up

    def warm_up(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Compiles kernels and captures graphs, so that no request waits for that."""
        settings = self._settings
        context = self._model.context
        on_gpu = self._device.type == "cuda"
        max_tokens = min(self.groups.max_chunk_tokens, settings.max_model_len)

        # Dense prefill is used only if every attention layer supports it.
        if all(each.can_be_dense for each in self._attentions() if isinstance(each, PagedAttention)):
            rules = [self._model.kernels.prepare_dense(*kind, max_tokens) for kind in self._attention_kinds()]
            self._layout = replace(self._layout, dense=DenseRule.of_all(rules))
        self._warm_up_later_chunks(max_tokens)

        can_capture = context.tp.supports_cuda_graphs and context.ep.supports_cuda_graphs
        if on_gpu and can_capture and not settings.enforce_eager:

            def start_forward(batch: Batch) -> Forward:
                on_progress()
                return self._start_forward(batch)

            num_layers = len(self._layer_caches)
            self._graphs = capture_graphs(
                self.graph_shapes(), self._layout, start_forward, num_layers, self.in_lockstep
            )
            for part in (self._drafter, self._rollback):
                if part:
                    part.capture_graphs(on_progress)
            self._warm_up_around_graphs()

        self.dummy_run(num_tokens=1, num_sequences=1, params=SamplingParams(max_tokens=1))
        if on_gpu:
            for params in OTHER_SAMPLING_VARIANTS:
                self.dummy_run(num_tokens=1, num_sequences=1, params=params)
            self.dummy_drafts()
            self._warm_up_images()
            release_cached_memory()  # the allocator then keeps just what the largest step needs
            self.dummy_run(max_tokens, num_sequences=1, params=EVERY_SAMPLING_FEATURE)

    def _warm_up_later_chunks(self, max_tokens: int) -> None:
        """After a context, dense attention has kernels of its own, which may differ for a short and a long chunk."""
        layout = self._layout
        self._layout = replace(layout, dense=layout.dense._replace(min_long_pairs=0))
        for length in {layout.dense.min_long_tokens, *layout.dense.lengths[:1]}:
            if length <= max_tokens and length < self._settings.max_model_len:
                self.dummy_run(length, num_sequences=1, params=SamplingParams(max_tokens=1), start=1)
        self._layout = layout

    def _warm_up_images(self) -> None:
        """Runs the tower, and compiles bidirectional attention, both with its keys split and without."""
        if self._encoder:
            self._encoder.warm_up()
        if not (self._vision and self._vision.shape.is_bidirectional):
            return
        longest = min(self.groups.max_chunk_tokens, self._settings.max_model_len)
        for length in {2, max(longest, 2)}:
            tables = tuple(bytes(4 * ceil(length / size)) for size in self.groups.block_sizes)
            new = NewSequence(0, bytes(4 * length), length, SamplingParams(1), (Image(0, 1, b"", 0, 0),))
            if self._encoder:
                self._encoder.embeddings[b""] = self._model.embed(self._states.leads.new_zeros(1))
            images = ImagePlan((), (ImageUse(0, 0, b""),), {b"": 1}, 0)
            chunks = (Chunk(0, 0, length, True, tables),)
            self.run(StepPlan(chunks, (new,), dp_max_tokens=length if self.in_lockstep else 0, images=images))
            self._states.remove(0)

    def _warm_up_around_graphs(self) -> None:
        """Loads the head's kernels and pins memory now. Both wait for the GPU, which would delay a step's tokens."""
        if self._model.is_last_stage:
            hidden = max((graph.hidden for graph in self._graphs if not graph.shape.has_prompts), key=len)
            for num_rows in range(min(len(hidden), SAMPLES_AT_ONCE), 0, -1):  # cuBLAS chooses its kernel by this
                self._model.local_logits(hidden[:num_rows])
        pinned = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in PINNED_SIZES]
        pinned.clear()  # torch keeps them for reuse

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def graph_shapes(self) -> list[BatchShape]:
        """The shapes of the CUDA graphs, in the order in which a step tries them."""
        settings = self._settings
        shapes = self._decode_shapes
        if not self.in_lockstep:
            shapes += prefill_shapes(min(settings.max_num_batched_tokens, settings.max_model_len), self._layout)
            max_mixed_tokens = min(settings.max_num_batched_tokens, self._max_mixed_tokens)
            shapes += mixed_shapes(max_mixed_tokens, settings.max_num_seqs, self._layout)
        elif not settings.dual_batch_overlap:  # which splits steps with prompts eagerly
            max_mixed_tokens = min(settings.max_num_batched_tokens, max_lockstep_tokens(settings.dp))
            shapes += mixed_shapes(max_mixed_tokens, settings.max_num_seqs, self._layout)
        if self.groups.sharing_groups:
            shapes += sharing_shapes(shapes)
        if self._adapters:  # ranks in lockstep must replay the same graph, whichever of them has an adapter
            adapted = [replace(shape, has_adapters=True) for shape in shapes]
            shapes = adapted if self.in_lockstep else shapes + adapted
        return list(map(split_shape, shapes)) if settings.dual_batch_overlap else shapes

    @property
    def _decode_shapes(self) -> list[BatchShape]:
        largest = max(self._settings.max_num_seqs, self._max_draft_rows)
        return decode_shapes(min(largest, max_lockstep_decodes(self._settings.dp)) if self.in_lockstep else largest)

    @property
    def _max_draft_rows(self) -> int:
        settings = self._settings
        most = min(MAX_DRAFT_ROWS, settings.max_num_batched_tokens, settings.max_num_seqs * (1 + MAX_DRAFTS))
        return most if settings.speculate else 0

    def dummy_drafts(self) -> None:
        """Runs about the largest step with drafts, if the engine speculates. It samples more rows than any other."""
        num_sequences = min(self._settings.max_num_seqs, self._max_draft_rows // 2)
        if num_sequences and self._settings.max_model_len > MAX_DRAFTS + 2:
            num_drafts = self._max_draft_rows // num_sequences - 1
            self.dummy_run(num_sequences, num_sequences, EVERY_SAMPLING_FEATURE, start=1, num_drafts=num_drafts)

    def dummy_run(
        self, num_tokens: int, num_sequences: int, params: SamplingParams, start: int = 0, num_drafts: int = 0
    ) -> None:
        """Runs a step of dummy prompts, each from position `start`. All their KV goes to the null block.

        With LoRA slots, it runs again with an adapter, which has other kernels and needs more memory.
        """
        new_sequences = []
        chunks = []
        for index in range(num_sequences):
            length = start + (num_tokens + index) // num_sequences
            block_tables = tuple(bytes(4 * ceil((length + num_drafts) / size)) for size in self.groups.block_sizes)
            new_sequences.append(NewSequence(index, bytes(4 * length), length, params))
            chunks.append(Chunk(index, start, length - start, True, block_tables, max_lead=min(num_drafts, 1)))
        masks = None
        if params.has_constraints:
            mask = b"\xff" * ceil(self.vocab_size / 8)
            masks = TokenMasks(tuple(range(num_sequences)), mask * num_sequences)
        dp_max_tokens = num_tokens * (1 + num_drafts) if self.in_lockstep else 0
        for adapter in ("", DUMMY_ADAPTER) if self._settings.max_loras else ("",):
            sequences = tuple(structs.replace(each, adapter=adapter) for each in new_sequences)
            self.run(StepPlan(tuple(chunks), sequences, (), False, num_drafts, dp_max_tokens), masks)
            for index in range(num_sequences):
                self._states.remove(index)

    def _attentions(self) -> list[Attention]:
        """Those of this stage's layers, and then the draft network's."""
        draft = self._model.draft
        layers = self._model.layers + (draft.layers if isinstance(draft, Decoder) else [])
        attentions = [layer.attention for layer in layers]
        return attentions if draft is None or isinstance(draft, Decoder) else [*attentions, draft.attention]

    def _attention_kinds(self) -> list[tuple[QueryShape, KVTensor, float]]:
        """For each distinct kind of attention: the shape of its queries, one layer's cache, and the softmax scale."""
        kinds = {}
        for attention, ((group, cache), *_) in zip(self._attentions(), self._layer_caches, strict=False):
            if isinstance(attention, PagedAttention):
                shape = QueryShape(attention.num_local_heads, attention.query_dim, TORCH_DTYPES[self._settings.dtype])
                kinds[group, shape, attention.softmax_scale] = (shape, cache, attention.softmax_scale)
        return list(kinds.values())


def release_cached_memory() -> None:
    torch.cuda.synchronize()  # memory that launched work still uses would not be released
    torch.cuda.empty_cache()
