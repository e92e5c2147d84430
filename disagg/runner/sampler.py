"""Samples tokens, computes logprobs, and starts copying them to the host. Nothing here waits for the device.

Sampling is Gumbel-max, and its noise is a hash of the seed, the position and the token. So a seed gives the same tokens
on every rank, in every batch, and after a preemption or a retry.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from disagg.kernels.interface import Kernels, Penalties, SamplingOptions
from disagg.protocol import Logprobs
from disagg.runner.request_state import RequestState, to_device
from disagg.scheduler.drafter import MAX_DRAFT_TOKENS
from disagg.scheduler.plan import StepResult
from disagg.settings import EngineSettings
from kv_transfer.codec import CompletedEvent, DeviceEvent

MAX_COUNT = torch.iinfo(torch.int16).max - MAX_DRAFT_TOKENS - 1  # leaves room to count a step's tokens
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
EARLY_STOP_BIAS = -1e30  # finite, so that a stop token is still drawn if a constraint allows nothing else


class SampleRequest(NamedTuple):
    """One row of logits to sample from."""

    state: RequestState
    num_output_tokens: int  # before this one
    draft_token: int | None = None  # if set, this row counts only if the row before it samples this token


class Sampler:
    def __init__(self, kernels: Kernels, settings: EngineSettings, vocab_size: int, device: torch.device) -> None:
        max_num_seqs = settings.max_num_seqs
        self._is_pipelined = settings.pp > 1  # every token then comes back through `count_accepted`
        self._kernels = kernels
        self._device = device
        # [max_num_seqs, vocab], by RequestState.index. Only sequences with penalties use their rows.
        self._in_prompt = torch.empty(max_num_seqs, vocab_size, dtype=torch.bool, device=device)
        self._output_counts = torch.empty(max_num_seqs, vocab_size, dtype=torch.int16, device=device)

    def add(self, state: RequestState) -> None:
        if not state.params.has_penalties:
            return
        token_ids = to_device(torch.tensor(state.token_ids, dtype=torch.int64), self._device)
        prompt = token_ids[: state.num_prompt_tokens]
        output = token_ids[state.num_prompt_tokens :]
        self._in_prompt[state.index].zero_().index_fill_(0, prompt, True)
        counts = output.new_zeros(self._output_counts.shape[1]).index_add_(0, output, torch.ones_like(output))
        self._output_counts[state.index] = counts.clamp(max=MAX_COUNT)

    def count_accepted(self, state: RequestState, token_ids: tuple[int, ...]) -> None:
        """Counts output tokens for penalties, where `sample` could not: after drafts, or with pipeline stages."""
        if state.params.has_penalties:
            self._count([(state.index, token) for token in token_ids], 1)
            self._output_counts[state.index].clamp_(max=MAX_COUNT)

    def sample(self, logits: Tensor, requests: list[SampleRequest], masked_rows: list[int], masks: bytes) -> Tensor:
        """[requests, vocab] -> token ids [requests]. The logits are left as they are."""
        biases = [(row, token, bias) for row, request in enumerate(requests) for token, bias in _biases(request)]
        penalized = [row for row, each in enumerate(requests) if each.state.params.has_penalties]
        if biases or penalized or masked_rows:
            logits = logits.to(torch.float32, copy=True).contiguous()

        if biases:
            rows, tokens, amounts = (self._upload(column) for column in zip(*biases, strict=True))
            logits.view(-1).index_add_(0, rows * logits.shape[1] + tokens, amounts.float())
        if penalized:
            self._penalize(logits, requests, penalized)
        if masked_rows:
            bits = torch.from_numpy(np.frombuffer(bytearray(masks), np.uint8)).view(len(masked_rows), -1)
            self._kernels.mask_logits(logits, self._upload(masked_rows), to_device(bits, self._device))

        options = [_options(request) for request in requests]
        truncates = any(each.truncates for each in options)
        token_ids = self._kernels.sample(logits, self._upload(options, torch.float32), truncates)
        if penalized and not self._is_pipelined:
            self._count_sampled(token_ids, requests, penalized)
        return token_ids

    def _count_sampled(self, token_ids: Tensor, requests: list[SampleRequest], penalized: list[int]) -> None:
        drafting = {each.state.index for each in requests if each.draft_token is not None}
        if counted := [
            (row, requests[row].state.index) for row in penalized if requests[row].state.index not in drafting
        ]:
            rows, request_indices = self._upload(counted).T
            sampled = (request_indices, token_ids[rows])
            self._output_counts[sampled] = self._output_counts[sampled].clamp(max=MAX_COUNT - 1) + 1

    def _penalize(self, logits: Tensor, requests: list[SampleRequest], rows: list[int]) -> None:
        """A row after a draft token is penalized as if the draft up to there had been output."""
        rows_by_depth: list[list[int]] = [[] for _ in range(1 + MAX_DRAFT_TOKENS)]
        depth = 0
        for row in rows:
            depth = 0 if requests[row].draft_token is None else depth + 1
            rows_by_depth[depth].append(row)
        assumed: list[tuple[int, int]] = []
        for same_depth in filter(None, rows_by_depth):
            these = [requests[row] for row in same_depth]
            drafted = [(each.state.index, each.draft_token) for each in these if each.draft_token is not None]
            self._count(drafted, 1)
            assumed += drafted
            table = self._upload([_penalties(row, requests[row].state) for row in same_depth], torch.float32)
            self._kernels.penalize(logits, table, self._in_prompt, self._output_counts)
        self._count(assumed, -1)

    def _count(self, outputs: list[tuple[int, int]], amount: int) -> None:
        """Adds `amount` to the output count of each (request index, token)."""
        if outputs:
            table = self._upload([(*output, count * amount) for output, count in Counter(outputs).items()])
            request_indices, tokens, amounts = table.T
            self._output_counts[request_indices, tokens] += amounts.short()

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


class PendingLogprobs:
    """Logprobs of the raw logits, before temperature, penalties and biases."""

    def __init__(self, logits: Tensor, token_ids: Tensor, sequence_ids: list[int], num_top: list[int]) -> None:
        """logits is [rows, vocab]. The rest give each row's token, its sequence, and how many alternatives it wants."""
        self._sequence_ids = sequence_ids
        self._num_top = num_top
        logprobs = logits.float().log_softmax(-1).clamp(min=LOWEST_LOGPROB)  # NaN stays, and ends the sequence
        top = logprobs.topk(min(logits.shape[1], max(num_top)))
        self._chosen = to_host(logprobs.gather(1, token_ids[:, None].long().clamp(min=0))[:, 0])
        self._top_tokens = to_host(top.indices)
        self._top_logprobs = to_host(top.values)

    def append_to(self, by_sequence: dict[int, list[Logprobs]]) -> None:
        chosen = self._chosen.tolist()
        top_tokens = self._top_tokens.tolist()
        top_logprobs = self._top_logprobs.tolist()
        for row, sequence_id in enumerate(self._sequence_ids):
            top = list(zip(top_tokens[row], top_logprobs[row], strict=True))[: self._num_top[row]]
            by_sequence.setdefault(sequence_id, []).append(Logprobs(chosen[row], top))


@dataclass
class PendingResult:
    sampled_ids: list[int] = field(default_factory=list)  # the sequence of each chunk that sampled
    token_ids: Tensor | None = None  # [len(sampled_ids)]
    logprobs: PendingLogprobs | None = None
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
        if self.logprobs:
            self.logprobs.append_to(result.logprobs)
        for part in self.prompt_logprobs:
            part.append_to(result.prompt_logprobs)
        return result


def to_host(values: Tensor) -> Tensor:
    """Starts a copy, which is valid once the work launched so far has finished."""
    return values.to(torch.device("cpu"), non_blocking=True)
