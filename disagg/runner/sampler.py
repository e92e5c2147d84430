"""Samples tokens, computes logprobs, and starts copying them to the host. Nothing here waits for the device.

Sampling is Gumbel-max, and its noise is a hash of the seed, the position and the token. So a seed gives the same tokens
on every rank, in every batch, and after a preemption or a retry.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from disagg.kernels.interface import Kernels, Penalties, SamplingOptions
from disagg.protocol import Logprobs, SamplingParams
from disagg.runner.request_state import RequestState, to_device
from disagg.scheduler.plan import MAX_DRAFTS, StepResult
from disagg.settings import EngineSettings, LogprobsMode
from kv_transfer.codec import CompletedEvent, DeviceEvent
from kv_transfer.tensor import Allocator, torch_allocator

MAX_COUNT = torch.iinfo(torch.int16).max - MAX_DRAFTS - 1  # leaves room to count a step's tokens
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
EARLY_STOP_BIAS = -1e30  # finite, so that a stop token is still drawn if a constraint allows nothing else


class SampleRequest(NamedTuple):
    """One row of logits to sample from."""

    state: RequestState
    num_output_tokens: int  # before this one, without the sequence's lead (see speculation.py)
    max_lead: int = 0


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        settings: EngineSettings,
        vocab_size: int,
        device: torch.device,
        allocator: Allocator | None = None,
    ) -> None:
        """A sleep may free what `allocator` gives, as `add` fills a sequence's rows again."""
        empty = allocator or torch_allocator(device)
        self._is_pipelined = settings.pp > 1  # every token then comes back through `count_outputs`
        self._kernels = kernels
        self._device = device
        # [max_num_seqs, vocab], by RequestState.index. Only sequences with penalties use their rows.
        self._in_prompt = empty((settings.max_num_seqs, vocab_size), torch.bool)
        self._output_counts = empty((settings.max_num_seqs, vocab_size), torch.int16)

    def add(self, state: RequestState) -> None:
        if not state.params.has_penalties:
            return
        token_ids = to_device(torch.tensor(state.token_ids, dtype=torch.int64), self._device)
        prompt = token_ids[: state.num_prompt_tokens]
        output = token_ids[state.num_prompt_tokens :]
        self._in_prompt[state.index].zero_().index_fill_(0, prompt, True)
        counts = output.new_zeros(self._output_counts.shape[1]).index_add_(0, output, torch.ones_like(output))
        self._output_counts[state.index] = counts.clamp(max=MAX_COUNT)

    def count_outputs(self, state: RequestState, token_ids: tuple[int, ...]) -> None:
        """Counts output tokens for penalties. With pipeline stages, they come from the host."""
        if state.params.has_penalties:
            tokens, amounts = self._upload(list(Counter(token_ids).items())).T
            self._count(torch.full_like(tokens, state.index), tokens, amounts.short())

    def count_accepted(self, states: list[RequestState], sampled: Tensor, num_accepted: Tensor) -> None:
        """Counts the output of a step with drafts for penalties. sampled is [sequences, 1 + drafts]."""
        penalized = [(row, state.index) for row, state in enumerate(states) if state.params.has_penalties]
        if penalized and not self._is_pipelined:
            rows, request_indices = self._upload(penalized).T
            num_accepted = num_accepted[rows]
            for depth, tokens in enumerate(sampled[rows].T):
                self._count(request_indices, tokens, num_accepted >= depth)

    def sample(
        self,
        logits: Tensor,
        requests: list[SampleRequest],
        masked_rows: list[int],
        masks: bytes,
        drafts: Tensor | None = None,
        leads: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """[requests, vocab] -> token ids [requests], and the logits after biases, penalties and masks, as a copy.

        With `drafts` [sequences, k], each sequence has 1 + k requests, and the caller must call `count_accepted`.
        `leads` [requests] is needed if any request has a `max_lead`.
        """
        biases = [(row, token, bias) for row, request in enumerate(requests) for token, bias in _biases(request)]
        penalized = [row for row, each in enumerate(requests) if each.state.params.has_penalties]
        if biases or penalized or masked_rows:
            logits = logits.to(torch.float32, copy=True).contiguous()

        if biases:
            rows, tokens, amounts = (self._upload(column) for column in zip(*biases, strict=True))
            if leads is not None:  # accepted drafts may have reached min_tokens
                num_missing = [each.state.params.min_tokens - each.num_output_tokens for each in requests]
                has_min_tokens = (leads >= self._upload(num_missing))[rows]
                amounts = amounts.float().masked_fill(has_min_tokens & (amounts <= EARLY_STOP_BIAS), 0)
            logits.view(-1).index_add_(0, rows * logits.shape[1] + tokens, amounts.float())
        if penalized:
            self._penalize(logits, requests, penalized, drafts)
        if masked_rows:
            bits = torch.from_numpy(np.frombuffer(bytearray(masks), np.uint8)).view(len(masked_rows), -1)
            self._kernels.mask_logits(logits, self._upload(masked_rows), to_device(bits, self._device))

        options = [_options(request) for request in requests]
        truncates = any(each.truncates for each in options)
        if leads is not None and any(each.temperature for each in options):
            table = self._options_after_leads(requests, leads)
        else:
            table = self._upload(options, torch.float32)
        token_ids = self._kernels.sample(logits, table, truncates)
        if penalized and drafts is None and not self._is_pipelined:
            rows, request_indices = self._upload([(row, requests[row].state.index) for row in penalized]).T
            self._count(request_indices, token_ids[rows], 1)
        return token_ids, logits

    def _options_after_leads(self, requests: list[SampleRequest], leads: Tensor) -> Tensor:
        """The noise depends on the position, so this uploads the options for every position that a row may have."""
        options: list[SamplingOptions] = []
        indices = []  # each row's options if its lead is 0
        previous = None
        for state, num_output_tokens, max_lead in requests:
            # A draft's row follows the row before it, and so adds only one position.
            for lead in range(max_lead if state is previous else 0, max_lead + 1):
                options.append(_options(SampleRequest(state, num_output_tokens + lead)))
            indices.append(len(options) - 1 - max_lead)
            previous = state
        return self._upload(options, torch.float32)[self._upload(indices) + leads]

    def _penalize(self, logits: Tensor, requests: list[SampleRequest], rows: list[int], drafts: Tensor | None) -> None:
        """A draft's row is penalized as if the drafts up to there had been output."""
        width = 1 if drafts is None else 1 + drafts.shape[1]

        def penalize(depth: int) -> None:
            table = self._upload([_penalties(row, requests[row].state) for row in rows[depth::width]], torch.float32)
            self._kernels.penalize(logits, table, self._in_prompt, self._output_counts)

        penalize(0)
        if drafts is not None:
            sequences, indices = self._upload([(row // width, requests[row].state.index) for row in rows[::width]]).T
            by_depth = drafts[sequences].T
            for depth, tokens in enumerate(by_depth, 1):
                self._output_counts[indices, tokens] += 1
                penalize(depth)
            for tokens in by_depth:
                self._output_counts[indices, tokens] -= 1

    def _count(self, request_indices: Tensor, token_ids: Tensor, amounts: Tensor | int) -> None:
        """Adds to the output counts of distinct pairs of a request and a token."""
        pairs = (request_indices, token_ids)
        self._output_counts[pairs] = (self._output_counts[pairs] + amounts).clamp(max=MAX_COUNT)

    def _upload(self, values: object, dtype: torch.dtype | None = None) -> Tensor:
        return to_device(torch.tensor(values, dtype=dtype), self._device)


def is_plain_greedy(request: SampleRequest) -> bool:
    """Whether the request needs only the argmax of the raw logits."""
    params = request.state.params
    changes_logits = params.temperature or params.has_penalties or params.has_constraints or _biases(request)
    return not changes_logits and params.logprobs is None


def _options(request: SampleRequest) -> SamplingOptions:
    params = request.state.params
    if not params.temperature:
        return SamplingOptions()
    name = f"{params.seed}/{request.num_output_tokens}".encode()
    keys = (xxh32_intdigest(name, 0) >> 8, xxh32_intdigest(name, 1) >> 8)
    return SamplingOptions(params.temperature, *keys, params.top_k, params.top_p, params.min_p)


def _penalties(row: int, state: RequestState) -> Penalties:
    params = state.params
    return Penalties(row, state.index, params.repetition_penalty, params.frequency_penalty, params.presence_penalty)


def _biases(request: SampleRequest) -> tuple[tuple[int, float], ...]:
    params = request.state.params
    if request.num_output_tokens >= params.min_tokens:
        return params.logit_bias
    return (*params.logit_bias, *((token, EARLY_STOP_BIAS) for token in params.stop_tokens))


def as_sampled(logits: Tensor, token_ids: Tensor, params: list[SamplingParams]) -> Tensor:
    """Applies temperature, top-k, min-p and top-p as `Kernels.sample` does, so the softmax is what it drew from.

    logits is [rows, vocab], and token_ids [rows] are the tokens that were drawn. A greedy row stays as it is.
    """
    options = [
        SamplingOptions(each.temperature, 0, 0, each.top_k, each.top_p, each.min_p)
        if each.temperature
        else SamplingOptions(1.0)
        for each in params
    ]
    table = to_device(torch.tensor(options, dtype=torch.float32), logits.device)
    temperature, _, _, top_k, top_p, min_p = table.T[..., None]
    scaled: Tensor = logits.float() / temperature
    if not any(each.truncates for each in options):
        return scaled
    ranked = scaled.sort(descending=True).values
    weights = (ranked - ranked[:, :1]).exp()  # relative to the best token's probability
    kept = (weights >= min_p) & ((top_k == 0) | (torch.arange(logits.shape[1], device=logits.device) < top_k))
    mass = (weights * kept).cumsum(1)
    kept[:, 1:] &= (top_p >= 1) | (mass[:, :-1] < top_p * mass[:, -1:])
    lowest = ranked.gather(1, (kept.sum(1, keepdim=True) - 1).clamp(min=0))
    drawn = scaled.gather(1, token_ids[:, None].long().clamp(min=0))  # the kernel may round the threshold differently
    return scaled.masked_fill(scaled < torch.minimum(lowest, drawn), -math.inf)


class PendingLogprobs:
    def __init__(
        self, logits: Tensor, token_ids: Tensor, sequence_ids: list[int], num_top: list[int], mode: LogprobsMode
    ) -> None:
        """logits is [rows, vocab]. The rest give each row's token, its sequence, and how many alternatives it wants."""
        self._sequence_ids = sequence_ids
        self._num_top = num_top
        logprobs = logits.float() if mode.endswith("_logits") else logits.float().log_softmax(-1)
        top = logprobs.topk(min(logits.shape[1], max(num_top)))
        chosen = logprobs.gather(1, token_ids[:, None].long().clamp(min=0))[:, 0]
        self._chosen = to_host(chosen.clamp(min=LOWEST_LOGPROB))  # NaN stays, and ends the sequence
        self._top_tokens = to_host(top.indices)
        self._top_logprobs = to_host(top.values.clamp(min=LOWEST_LOGPROB))

    def append_to(self, by_sequence: dict[int, list[Logprobs]]) -> None:
        chosen = self._chosen.tolist()
        top_tokens = self._top_tokens.tolist()
        top_logprobs = self._top_logprobs.tolist()
        for row, sequence_id in enumerate(self._sequence_ids):
            top = list(zip(top_tokens[row], top_logprobs[row], strict=True))[: self._num_top[row]]
            by_sequence.setdefault(sequence_id, []).append(Logprobs(chosen[row], top))


@dataclass
class PendingResult:
    sampled_ids: list[int] = field(default_factory=list)  # the sequence of each row that sampled
    token_ids: Tensor | None = None  # [len(sampled_ids)]
    num_accepted: Tensor | None = None  # [sequences], in a step with drafts
    logprobs: list[PendingLogprobs] = field(default_factory=list)  # one for each logprobs_mode in the batch
    prompt_logprobs: list[PendingLogprobs] = field(default_factory=list)
    copied: DeviceEvent = field(default_factory=CompletedEvent)

    def is_ready(self) -> bool:
        return self.copied.query()

    def result(self) -> StepResult:
        """Valid only once `is_ready`."""
        tokens = [] if self.token_ids is None else self.token_ids.tolist()
        result = StepResult({})
        for sequence_id, token in zip(self.sampled_ids, tokens, strict=True):
            result.token_ids.setdefault(sequence_id, []).append(token)
        if self.num_accepted is not None:
            for sampled, num_accepted in zip(result.token_ids.values(), self.num_accepted.tolist(), strict=True):
                del sampled[num_accepted + 1 :]
        for part in self.logprobs:
            part.append_to(result.logprobs)
        for part in self.prompt_logprobs:
            part.append_to(result.prompt_logprobs)
        return result


def to_host(values: Tensor) -> Tensor:
    """Starts a copy, which is valid once the work launched so far has finished."""
    return values.to(torch.device("cpu"), non_blocking=True)
