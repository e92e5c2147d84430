"""What a deployment asks of the hardware."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from topology.inventory import GpuId, format_size

Section = Literal["prefill", "decode"]


@dataclass(frozen=True)
class MemoryNeed:
    """Of one rank, in bytes."""

    weights: int
    kv: int
    overhead: int = 0  # an estimate, unlike the other two
    kv_grows: bool = False  # kv is a minimum: the cache takes whatever the rank is given

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.overhead

    @property
    def fixed_total(self) -> int | None:
        return None if self.kv_grows else self.total

    def __str__(self) -> str:
        parts = {"weights": self.weights, "KV": self.kv, "working memory": self.overhead}
        return " + ".join(f"{format_size(size)} {name}" for name, size in parts.items() if size)


@dataclass(frozen=True)
class Wish:
    """Some instances of one shape."""

    section: Section
    instances: int = 1
    tp: int = 1
    dp: int = 1
    pp: int = 1
    gpus: tuple[GpuId, ...] | None = None  # set aside for this section
    need: MemoryNeed | None = None
    valid_tps: tuple[int, ...] = ()  # what the model allows, for suggestions

    @property
    def size(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def ranks(self) -> int:
        return self.instances * self.size

    def __str__(self) -> str:
        degrees = "".join(f" x {name} {count}" for name, count in (("DP", self.dp), ("PP", self.pp)) if count > 1)
        return f"{self.instances} {self.section} x TP {self.tp}{degrees}"


@dataclass(frozen=True)
class Wishes:
    prefill: Wish
    decode: Wish
    device: Literal["cuda", "cpu"] = "cuda"
    colocated: bool = False
    share_gpus: bool = False
    utilization: float = 0.9  # of each GPU, for all of our ranks on it

    @property
    def sections(self) -> tuple[Wish, Wish]:
        return self.prefill, self.decode


def itemize_needs(ranks: Iterable[Wish]) -> str:
    """The sums behind a refusal, given one wish for each rank."""
    counts = Counter(ranks).items()
    return "; ".join(
        f"{wish.section}: {wish.need}" + (f", {count} times" if count > 1 else "") for wish, count in counts
    )
