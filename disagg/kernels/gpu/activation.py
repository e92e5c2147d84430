"""The activations of gated MLPs, as a function for the kernels that fuse them."""

import triton
import triton.language as tl

from disagg.kernels.specs import SWIGLU_OAI_ALPHA

_SWIGLU_OAI_ALPHA = tl.constexpr(SWIGLU_OAI_ALPHA)


@triton.jit
def activate_tile(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT > 0:
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    if KIND == "swiglu_oai":
        result = gate * tl.sigmoid(gate * _SWIGLU_OAI_ALPHA) * (up + 1)
    elif KIND == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi)
        result = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        result = gate * tl.sigmoid(gate) * up
    return result
