"""Expert parallelism: sends tokens to the experts on other DP ranks (dispatch), and sums the results back (combine).

PaddedExchange all-gathers every token, padded to the largest batch. Its shapes are fixed, so it works in CUDA graphs.
TokenDispatch sends each token only to its experts' ranks by all-to-all, but needs a host sync for the counts. Both
yield while a collective is in flight (see `Pausing`).
"""

from disagg.layers.context import Communicator, Pausing
from disagg.layers.module import Tensor


class PaddedExchange:
    def __init__(self, ep: Communicator, num_tokens: int, padded_tokens: int) -> None:
        self._ep = ep
        self._num_tokens = num_tokens
        self._padded_tokens = padded_tokens

    def dispatch(self, *tensors: Tensor) -> Pausing[list[Tensor]]:
        """Each [tokens, ...] -> [ranks * padded_tokens, ...]"""
        arriving = [self._ep.start_all_gather(self._pad(x)) for x in tensors]
        yield
        return [each.wait().flatten(0, 1) for each in arriving]

    def combine(self, results: Tensor) -> Pausing[Tensor]:
        """[ranks * padded_tokens, hidden] -> the sum over the ranks for this rank's tokens, [tokens, hidden]."""
        returning = self._ep.start_reduce_scatter(results.unflatten(0, (-1, self._padded_tokens)))
        yield
        return returning.wait()[: self._num_tokens]

    def _pad(self, x: Tensor) -> Tensor:
        if len(x) == self._padded_tokens:
            return x
        padded = x.new_zeros(self._padded_tokens, *x.shape[1:])
        padded[: len(x)] = x
        return padded


class TokenDispatch:
    """One layer's all-to-all exchange. The constructor is a collective: it all-gathers the ranks' token counts."""

    def __init__(self, ep: Communicator, expert_ids: Tensor, num_experts: int) -> None:
        """expert_ids is [tokens, top_k]."""
        owners = ((expert_ids.long() + 1) * ep.size - 1) // num_experts  # the inverse of Communicator.shard
        is_sent = owners.new_zeros(len(owners), ep.size).scatter_(1, owners, 1)
        self._ep = ep
        self._num_tokens, self._top_k = expert_ids.shape
        # [source rank][target rank]
        self._counts: list[list[int]] = ep.start_all_gather(is_sent.sum(0)).wait().tolist()
        self._rows = is_sent.T.nonzero()[:, 1]  # the tokens to send, sorted by target rank
        self._sent = self._counts[ep.rank]
        self._received = [by_target[ep.rank] for by_target in self._counts]

    def beats_all_gather(self, padded_tokens: int, token_bytes: int) -> bool:
        """Whether dispatch and combine move fewer bytes than PaddedExchange would. Every rank gets the same answer."""
        num_travelling = sum(sum(by_target) - by_target[source] for source, by_target in enumerate(self._counts))
        num_gathered = self._ep.size * (self._ep.size - 1) * padded_tokens
        choice_bytes = 8 * self._top_k  # an int32 id and a float32 weight per expert
        return num_travelling * (2 * token_bytes + choice_bytes) < num_gathered * 2 * token_bytes

    def dispatch(self, *tensors: Tensor) -> Pausing[list[Tensor]]:
        """Each [tokens, ...] -> the tokens of all ranks that have an expert here, [received, ...]."""
        arriving = [self._ep.start_all_to_all(x[self._rows], self._sent, self._received) for x in tensors]
        yield
        return [each.wait() for each in arriving]

    def combine(self, results: Tensor) -> Pausing[Tensor]:
        """[received, hidden] -> the sum over the ranks for each of this rank's tokens, [tokens, hidden]."""
        returning = self._ep.start_all_to_all(results, self._received, self._sent)
        yield
        total = results.new_zeros(self._num_tokens, results.shape[1])
        for rows, part in zip(self._rows.split(self._sent), returning.wait().split(self._sent), strict=True):
            total.index_add_(0, rows, part)  # one rank at a time, so that the sum is deterministic
        return total
