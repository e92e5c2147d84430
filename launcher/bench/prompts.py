"""Makes prompts of token ids or words from numbers, so that prompts share a prefix exactly where their numbers do."""

import secrets
from array import array
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy
from numpy.typing import NDArray

Prompt: TypeAlias = "array[int] | str"
Numbers = NDArray[numpy.uint64]
Vocabulary = Callable[[Numbers], Prompt]  # gives one token for each number

# Each of these words is one token in the common tokenizers.
WORDS = (  # noqa: SIM905
    "time year way day man thing life child world school state family group hand part place case week work night point "
    "home water room area money story fact month book eye job word side kind head house power hour game line end law "
    "car city name team idea body face door art war party change reason girl air force music road paper tree"
).split()


def token_ids(ids: range, numbers: Numbers) -> "array[int]":
    return array("i", (ids.start + _scramble(numbers) % numpy.uint64(len(ids))).astype(numpy.int32).tobytes())


def words(numbers: Numbers) -> str:
    return "".join([f" {WORDS[index]}" for index in (_scramble(numbers) % numpy.uint64(len(WORDS))).tolist()])


def new_offset() -> int:
    """Added to a prompt's numbers, it gives tokens that no earlier prompt has had."""
    return secrets.randbits(62)


def make_prompt(vocabulary: Vocabulary, spans: Iterable[range], offset: int) -> Prompt:
    numbers = numpy.concatenate([numpy.arange(span.start, span.stop, dtype=numpy.uint64) for span in spans])
    return vocabulary(numbers + numpy.uint64(offset))


def random_prompt(vocabulary: Vocabulary, num_tokens: int) -> Prompt:
    return make_prompt(vocabulary, [range(num_tokens)], new_offset())


def _scramble(numbers: Numbers) -> Numbers:
    """A multiplicative hash, so that consecutive numbers give unrelated tokens."""
    multiplier, half = numpy.uint64(0x9E3779B97F4A7C15), numpy.uint64(32)
    mixed = numbers * multiplier
    scrambled: Numbers = (mixed ^ (mixed >> half)) * multiplier
    return scrambled >> half
