"""A launched step's results, on their way to the host."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from disagg.engine.step import StepResult
from disagg.protocol import Logprobs
from kv_transfer.codec import Fence, Passed

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Scores:
    """Logprobs of the model itself: before temperature, penalties and biases."""

    def __init__(self, logits: Tensor, tokens: Tensor, owners: list[tuple[int, int]]) -> None:
        """`owners` gives each row's sequence and how many alternatives it wants."""
        self._owners = owners
        logprobs = logits.float().log_softmax(-1).nan_to_num(LOWEST_LOGPROB, neginf=LOWEST_LOGPROB)
        top = logprobs.topk(min(logits.shape[1], max(count for _, count in owners)))
        self._host = [to_host(x) for x in (logprobs.gather(1, tokens[:, None].long())[:, 0], top.indices, top.values)]

    def read(self) -> list[tuple[int, Logprobs]]:
        return [
            (id, Logprobs(chosen, list(zip(tokens[:count], values[:count], strict=True))))
            for (id, count), chosen, tokens, values in zip(self._owners, *(x.tolist() for x in self._host), strict=True)
        ]


@dataclass
class PendingResult:
    tokens: Tensor | None = None
    scores: Scores | None = None
    prompt_scores: list[Scores] = field(default_factory=list)
    done: Fence = field(default_factory=Passed)

    def read(self) -> StepResult:
        prompts = defaultdict(list)
        for scores in self.prompt_scores:
            for id, logprobs in scores.read():
                prompts[id].append(logprobs)
        tokens = [] if self.tokens is None else self.tokens.tolist()
        return StepResult(tokens, dict(self.scores.read() if self.scores else ()), prompts)


def to_host(values: Tensor) -> Tensor:
    """Valid once the work launched so far is done."""
    return values.to(torch.device("cpu"), non_blocking=True)
