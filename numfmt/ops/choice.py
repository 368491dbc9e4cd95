"""What a back end is asked, and what it answers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from numfmt.quant import QArray, Scheme

Implementation = str  # a name in `backends.BACKENDS`
Shape = tuple[int, int, int]  # rows, inputs and outputs


@dataclasses.dataclass(frozen=True)
class Choice:
    """The answer of `choose_implementation`.

    Attributes:
      implementation: the name that `matmul` takes as `implementation=`.
      reason: why it was chosen, in words.
    """

    implementation: Implementation
    reason: str = dataclasses.field(compare=False)
    _config: Any = dataclasses.field(default=None, repr=False)


class Problem(NamedTuple):
    """A product, as far as choosing goes.

    Attributes:
      w: a `QArray` or a `Compressed`, or the layout of a prepared weight.
      dtype: of the activations.
      shape: rows, inputs and outputs.
      platform: one of `PLATFORMS`.
      preparing: whether `w` is about to be laid out once, rather than at each product.
      likely: whether the product is expected to run on this platform.
    """

    w: Any
    dtype: DTypeLike
    shape: Shape
    platform: str
    preparing: bool
    likely: bool


class Backend(NamedTuple):
    """One way to multiply.

    Attributes:
      name: what `implementation=` takes.
      platforms: those that it runs on.
      choose: its settings for a problem, or else why it cannot run it. Unless it was asked for by
        name, it also declines what a later back end in the table does better.
      lay_out: one matrix in its layout, from an `Unpacked` or a `Compressed`, and the settings.
      multiply: `[rows, K]` by its layout, in the activations' dtype.
      layouts: the types that `multiply` reads. Others go through `lay_out` at each product.
      partial_sums: for a kernel, which runs for each shard, the dtype to give the activations
        where shards' results are to be added. It is None if XLA can partition `multiply` itself.
      for_shard: the settings for a shard, given the whole's, the weight, and the shapes of both.
      shrink: what `prepare` does last, outside `jit`, given the stack of layouts and the weight.
      takes_quantized: whether activations in a scheme can meet this weight without being decoded.
      multiply_quantized: `[..., K]` of such activations by one matrix, in float32.
      multiply_grouped: `[tiles, rows, K]`, each tile by its owner in a stack of `Tiles`.
    """

    name: Implementation
    platforms: tuple[str, ...]
    choose: Callable[[Problem, bool], Choice | str]
    lay_out: Callable[[Any, Any], Any]
    multiply: Callable[[jax.Array, Any, Any], jax.Array]
    layouts: tuple[type, ...]
    partial_sums: DTypeLike | None = None
    for_shard: Callable[[Any, Any, Shape, Shape], Any] = lambda config, *_: config
    shrink: Callable[[Any, Any], Any] = lambda layout, _: layout
    takes_quantized: Callable[[Scheme, Problem], bool] = lambda *_: False
    multiply_quantized: Callable[[QArray, Any], jax.Array] | None = None
    multiply_grouped: Callable[[jax.Array, jax.Array, Any, Any], jax.Array] | None = None
