"""M-RoPE for text: each image shifts the RoPE positions of all the tokens after it, generated ones included."""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

from disagg.images import Image, TowerShape, first_unfinished
from disagg.runner.request_state import RequestStates
from disagg.scheduler.plan import StepPlan


def token_grid(image: Image, shape: TowerShape) -> tuple[int, int]:
    """The rows and columns of its tokens."""
    pixels = shape.patch_size * isqrt(shape.patches_per_token)
    return image.height // pixels, image.width // pixels


def mrope_shift(image: Image, shape: TowerShape) -> int:
    """What an image adds to the RoPE positions after it. It takes only as many as its longer side has tokens."""
    return max(token_grid(image, shape)) - image.num_tokens


class RopeShifts:
    """Each sequence's RoPE position minus its token position, at the start of its latest chunk."""

    def __init__(self, states: RequestStates, shape: TowerShape) -> None:
        self._states = states
        self._shape = shape
        self._by_slot = np.zeros(len(states.leads), np.int32)
        self._before_last_image: set[int] = set()  # the ids of sequences whose shifts will still change
        self._is_used = False

    def update(self, plan: StepPlan) -> None:
        """Call it after `RequestStates.update`."""
        for new in plan.new_sequences:
            self._by_slot[self._states[new.id].index] = 0
        if plan.removed_ids or plan.new_sequences:
            self._before_last_image.difference_update(plan.removed_ids)
            self._before_last_image.update(new.id for new in plan.new_sequences if new.images)
        for chunk in plan.chunks if self._before_last_image else ():
            if chunk.id in self._before_last_image:
                state = self._states[chunk.id]
                num_passed = first_unfinished(state.images, chunk.start)
                self._by_slot[state.index] = sum(mrope_shift(each, self._shape) for each in state.images[:num_passed])
                self._is_used = True
                if num_passed == len(state.images):
                    self._before_last_image.remove(chunk.id)

    def apply(self, positions: NDArray[np.int32], table_offsets: NDArray[np.int32]) -> NDArray[np.int32]:
        """Both arguments and the result are [tokens]."""
        return positions + self._by_slot[table_offsets // self._states.max_blocks] if self._is_used else positions
