"""What an MoE block does with its routed experts' sum. The GPU does all of it in the kernel that makes that sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Epilogue(NamedTuple):
    """keep_residual * residual + scale * (routed + shared), all [tokens, hidden]. It overwrites the residual."""

    residual: Tensor | None = None
    keep_residual: bool = True
    scale: float = 1.0
    shared: Callable[[], Tensor] | None = None  # waits for the shared experts, which may run on a side stream

    def apply(self, routed: Tensor) -> Tensor:
        """The unfused form, which may overwrite `routed` too."""
        if self.shared:
            routed.add_(self.shared())
        if self.residual is not None and self.keep_residual:
            return self.residual.add_(routed, alpha=self.scale)
        scaled = routed if self.scale == 1 else routed.mul_(self.scale)
        return scaled if self.residual is None else self.residual.copy_(scaled)


NO_EPILOGUE = Epilogue()
