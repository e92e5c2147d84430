"""An image's place in a prompt, and the sizes of the vision tower that encodes it. Neither holds pixels or tensors."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct

CHANNELS = 3
MIN_ENCODER_CACHE_TOKENS = 8192
BATCH_PATCHES = 16384  # images of one size are encoded together, up to this many patches


class Image(Struct, frozen=True, array_like=True):
    """A run of tokens whose embeddings come from the vision tower. A processor that tiles a file makes several."""

    start: int  # the position of its first token
    num_tokens: int
    digest: bytes  # of the file, and of all that the processor does to it
    height: int  # in pixels, after resizing
    width: int
    # The tower's input is pixel * scale + offset, for each channel.
    scale: tuple[float, ...] = (1.0,) * CHANNELS
    offset: tuple[float, ...] = (0.0,) * CHANNELS

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    @property
    def num_bytes(self) -> int:
        return self.height * self.width * CHANNELS


def first_unfinished(images: Sequence[Image], position: int) -> int:
    """The index of the first image that has tokens at or after `position`."""
    return bisect_right(images, position, key=attrgetter("end"))


@dataclass(frozen=True)
class TowerShape:
    """What the scheduler and the planner need to know of a vision tower."""

    num_layers: int  # at least 1
    width: int
    mlp_width: int
    patch_size: int  # in pixels
    patches_per_token: int
    max_tokens: int  # of one Image
    is_bidirectional: bool = False  # in the language model, an image's tokens also attend to its later tokens

    def num_patches(self, image: Image) -> int:
        return image.num_tokens * self.patches_per_token

    def layer_flops(self, image: Image) -> int:
        patches = self.num_patches(image)
        return 4 * patches * self.width * (2 * self.width + self.mlp_width + patches)

    def cache_tokens(self, max_model_len: int) -> int:
        """The size of the encoder cache, which holds the tower's outputs."""
        return max(2 * min(self.max_tokens, max_model_len), MIN_ENCODER_CACHE_TOKENS)

    def working_numbers(self, max_model_len: int, hidden_size: int) -> int:
        """An estimate of the tower's largest activations, plus the encoder cache."""
        patches = max(min(self.max_tokens, max_model_len) * self.patches_per_token, BATCH_PATCHES)
        return patches * (2 * self.mlp_width + 8 * self.width) + self.cache_tokens(max_model_len) * hidden_size
