"""`thinking_token_budget`: ends a model's reasoning by forcing the closing marker, such as </think>.

The router replaces the next token, and the answer resumes from there as it would after an instance failure. So a budget
costs nothing until it is spent, whereas enforcing it in the engine would need a token mask in every step.
"""

from array import array
from dataclasses import dataclass

from disagg.protocol import Logprobs, TokenOutput
from disagg.router.apis.structured.output_parser import OutputParser
from disagg.router.backends.native import NativeRequest


@dataclass(frozen=True)
class ThinkingBudget:
    max_tokens: int  # between the markers
    closing_tokens: list[int]

    def is_spent(self, parser: OutputParser) -> bool:
        return parser.in_reasoning and parser.num_reasoning_tokens - parser.num_opening_tokens >= self.max_tokens

    def close_reasoning(self, request: NativeRequest, position: int, token: TokenOutput) -> list[TokenOutput]:
        """Replaces the request's tokens from `token` on, which is at `position`, and returns the new ones.

        It replaces nothing if the model is ending its reasoning, or its answer, by itself.
        """
        closing, sampling = self.closing_tokens, request.sampling
        before = request.generated[max(position - len(closing), 0) : position].tolist()
        num_written = max(n for n in range(len(closing)) if n == 0 or before[-n:] == closing[:n])
        if token.token == closing[num_written] or token.finish_reason == "stop":
            return []

        forced = closing[num_written:][: sampling.max_tokens - position]
        request.generated[position:] = array("i", forced)
        outputs = []
        for count, token_id in enumerate(forced, position + 1):
            logprobs = None if sampling.logprobs is None else Logprobs(0.0, [(token_id, 0.0)][: sampling.logprobs])
            outputs.append(
                TokenOutput(token.id, token_id, "length" if count == sampling.max_tokens else None, logprobs)
            )
        return outputs
