"""The lengths of generated prompts and answers: one number, a range, or a log-normal distribution."""

import math
import random
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

DEFAULT_SIGMA = 0.8
DEFAULT_MAX_OVER_MEDIAN = 10
COUNT = r"\s*\+?0*([1-9][0-9]{0,8})(?:\.0*)?\s*"
RANGE = re.compile(rf"{COUNT}(?:-{COUNT})?")
LOGNORMAL = re.compile(rf"\s*log-?normal\s*:{COUNT}(?::\s*([0-9]?\.[0-9]+|[0-9])\s*(?::{COUNT})?)?", re.IGNORECASE)


@dataclass(frozen=True)
class UniformLengths:
    low: int
    high: int

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.low, self.high)

    def as_option(self) -> int | str:
        return self.low if self.low == self.high else f"{self.low}-{self.high}"


@dataclass(frozen=True)
class LogNormalLengths:
    median: int
    sigma: float  # standard deviation of log(length)
    high: int

    def draw(self, rng: random.Random) -> int:
        length = round(rng.lognormvariate(math.log(self.median), self.sigma))
        return min(max(length, 1), self.high)

    def as_option(self) -> str:
        return f"lognormal:{self.median}:{self.sigma}:{self.high}"


def parse_lengths(value: Any) -> UniformLengths | LogNormalLengths:
    if match := RANGE.fullmatch(str(value)):
        low = int(match[1])
        high = int(match[2] or low)
        if high < low:
            raise ValueError(f"the range {value} runs backwards; write {high}-{low}")
        return UniformLengths(low, high)
    if match := LOGNORMAL.fullmatch(str(value)):
        median = int(match[1])
        high = int(match[3] or DEFAULT_MAX_OVER_MEDIAN * median)
        if high < median:
            raise ValueError(f"the maximum, {high}, is less than the median, {median}")
        return LogNormalLengths(median, float(match[2] or DEFAULT_SIGMA), high)
    raise ValueError(
        f"{value!r} is not a length; write a positive number, a range such as 100-2000, "
        "or lognormal:MEDIAN[:SIGMA[:MAX]] such as lognormal:1200:0.9"
    )


Lengths = Annotated[
    UniformLengths | LogNormalLengths, PlainValidator(parse_lengths), PlainSerializer(lambda each: each.as_option())
]
