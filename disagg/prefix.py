"""Names for prefixes: equal exactly when the salt and every token so far are equal."""

from array import array
from collections.abc import Iterator
from hashlib import sha256


class PrefixKeys:
    """One key for each full block of a growing token array, hashed only when asked for."""

    def __init__(self, tokens: "array[int]", block_size: int, salt: str) -> None:
        self._tokens, self._block_size = tokens, block_size
        self._keys = [sha256(salt.encode()).digest()]

    def between(self, first_block: int, end_token: int) -> Iterator[bytes]:
        size = self._block_size
        for block in range(first_block, min(end_token, len(self._tokens)) // size):
            for new in range(len(self._keys) - 1, block + 1):
                self._keys.append(sha256(self._keys[-1] + self._tokens[new * size : (new + 1) * size]).digest())
            yield self._keys[block + 1]
