"""The casts that the kernel can make."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp

BAND = 32  # values that a thread casts at a time for each copy; a block and a transform divide it
BLOCKS = 16, 32
_FLAGS = "ceil", "square", "stochastic", "rounds_rotation"


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one copy of a matrix is cast.

    Attributes:
      element: the dtype of E4M3, E5M2 or E2M1.
      block: how many neighbours share a scale; one of `BLOCKS`.
      scales: `"e8m0"` as in MX; `"e4m3"` under a tensor scale, as in NVFP4; or `"reciprocal"` for
        those in Transformer Engine's arithmetic, which multiplies values and does not divide them.
      ceil: whether scales round up, so that nothing clips.
      square: whether `block` rows share their scales too. There is then no transform.
      stochastic: whether the elements round stochastically, and not to nearest.
      points: the size of a Hadamard transform along the blocks, or 1 for none.
      signs: bit `i` negates value `i` of each group before that transform.
      rounds_rotation: whether its results are rounded to bf16.
    """

    element: Any
    block: int
    scales: Literal["e8m0", "e4m3", "reciprocal"]
    ceil: bool = False
    square: bool = False
    stochastic: bool = False
    points: int = 1
    signs: int = 0
    rounds_rotation: bool = False

    @property
    def width(self) -> int:
        """The bits of an element."""
        return jnp.finfo(self.element).bits

    def __str__(self) -> str:
        """Name all that makes the program, but for the signs, which are constants in it."""
        element = jnp.dtype(self.element).name.partition("_")[2].removesuffix("fn")
        flags = (name for name in _FLAGS if getattr(self, name))
        transform = [f"hadamard{self.points}"] * (self.points > 1)
        return "-".join([f"{element}x{self.block}", self.scales, *flags, *transform])


# For the copy with blocks along the rows, and for the transposed one. None leaves a copy out.
Rules = tuple[Rule | None, Rule | None]


@dataclasses.dataclass(frozen=True)
class Config:
    """The launch has no settings to tune."""
