"""What a pass is: what it needs gathered, and what it does to a group of layers."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.hadamard import hadamard
from numfmt.ptq.correction import Regression
from numfmt.ptq.rotations import block_for, both_sides
from numfmt.ptq.statistics import Statistics
from numfmt.quant import QArray, Scheme

if TYPE_CHECKING:
    from numfmt.calibration.tuning import Tuned, Tuning


class Needs(NamedTuple):
    """What the engine must gather, or know, before it runs a pass.

    The statistics of each group's inputs are always gathered for `Pass.apply`.

    Attributes:
      dense_batches: the share of the batches, and at least eight, from which statistics are
        gathered for `Pass.transform`. With 0, that method gets none.
      sample: whether `Layers.sample` is wanted.
      output_hessian: whether `Layers.output_hessian` is wanted. It takes a backward pass.
      errors: whether `Layers.errors` is wanted.
      token_power: with it, each row counts in the statistics by this power of its Fisher
        information. That takes a backward pass too.
      robust: whether that information is estimated in the less noisy way, and an unusually large
        row is trusted only by the same power of its size.
      more_batches: how many batches the model should write itself for each given one.
      activations: whether the pass makes sense only where activations are quantized.
      unrounded_inputs: whether the layers' own inputs must be seen before their rounding, as the
        pass may still change their basis.
      rounding: set by the one pass that chooses the codes, which runs last. `"feedback"` tells a
        size budget that other weights make up for each error.
      tuning: whether `Pass.tune` is called.
    """

    dense_batches: float = 0
    sample: bool = False
    output_hessian: bool = False
    errors: bool = False
    token_power: float | None = None
    robust: bool = False
    more_batches: int = 0
    activations: bool = False
    unrounded_inputs: bool = False
    rounding: Literal["nearest", "feedback"] | None = None
    tuning: bool = False

    @property
    def gradients(self) -> bool:
        """Whether a backward pass is needed."""
        return self.output_hessian or self.token_power is not None


class Layers(NamedTuple):
    """The layers that read one input, as one matrix, and what was gathered for them.

    Each expert, and each step of a scan, comes as a `Layers` of its own.

    Attributes:
      w: float32 `[outputs, inputs]`.
      scheme: the weights'.
      statistics: of the inputs, with each row counted by its token weight.
      samples: how many rows are behind the statistics.
      activations: the inputs' scheme, or None.
      sample: a few hundred input rows, drawn by their token weights, or None.
      output_hessian: `G.T @ G` for the gradients at the outputs. It is None if it was not asked
        for, or if there are too many outputs for so few rows.
      errors: for the even and the odd batches, how the outputs fall short of the original's. It is
        empty if it was not asked for, or if these layers have nothing to make up for.
      sources: for each input, the output of the operation before that it comes from. Inputs with
        one source must get one scale.
      head: the length of the runs of inputs whose rotation can be folded away; 1 if none can.
      rotation: the block of the Hadamard transform that `rotated` has applied; 1 for none.
      rotated_amax: the largest input after that transform, if activations have a static scale.
      quantized: `w` in its codes, once `rounded` has been called.
      note: what the rounding fell back to, for the report.
    """

    w: jax.Array
    scheme: Scheme
    statistics: Statistics
    samples: int = 1
    activations: Scheme | None = None
    sample: jax.Array | None = None
    output_hessian: jax.Array | None = None
    errors: tuple[Regression, ...] = ()
    sources: np.ndarray | None = None
    head: int = 1
    rotation: int = 1
    rotated_amax: jax.Array | None = None
    quantized: QArray | None = None
    note: str | None = None

    def rounded(self, quantized: QArray, note: str | None = None) -> "Layers":
        """Gives the layers with these codes for `w`. A rounding pass returns this."""
        return self._replace(quantized=quantized, note=note)

    def rotated(self) -> "Layers":
        """Gives the same layers in a Hadamard basis, into which they turn their inputs as they run.

        The block is the largest power of two, up to 128, that divides the width.
        """
        block = block_for(self.w.shape[1])
        if block == 1 or self.rotation > 1:
            return self
        statistics = self.statistics._replace(hessian=both_sides(self.statistics.hessian, block))
        if self.rotated_amax is not None:
            statistics = statistics._replace(amax=jnp.full_like(statistics.amax, self.rotated_amax))
        errors = tuple(
            Regression(both_sides(half.hessian, block), hadamard(half.cross, block, 0))
            for half in self.errors
        )
        return self._replace(
            w=hadamard(self.w, block),
            statistics=statistics,
            sample=None if self.sample is None else hadamard(self.sample, block),
            errors=errors,
            rotation=block,
        )


class InputTransform(NamedTuple):
    """A change to a group's inputs that leaves the function as it was.

    Attributes:
      scales: the inputs are divided by these, and the weights' columns are multiplied by them.
      rotates_heads: whether each run of `Layers.head` inputs is turned by a Hadamard matrix.
    """

    scales: ArrayLike | None = None
    rotates_heads: bool = False


@dataclasses.dataclass(frozen=True)
class Pass:
    """One step of a calibration method. A list of passes may be given as `method=`.

    Subclass it as a frozen dataclass, and override `needs` and the methods that it has a use for.
    For each block, the engine first calls each pass's `transform` on each group of layers. Then,
    group by group, it calls each pass's `apply` in the list's order, but the rounding pass's last.

    Examples:
      >>> @dataclasses.dataclass(frozen=True)
      ... class Pruning(Pass):
      ...     def apply(self, layers):
      ...         return layers._replace(w=jnp.where(jnp.abs(layers.w) < 0.1, 0, layers.w))
      >>> Pruning().needs.rounding is None
      True
    """

    @property
    def needs(self) -> Needs:
        """What the engine must gather for this pass."""
        return Needs()

    def transform(self, layers: Layers) -> InputTransform | None:
        """Chooses a change to the inputs, while the whole block is still dense.

        The engine folds it into the operation before. Where nothing says how, scales stay in the
        `QArray` as its `channel_scale`, or are not asked for if the file has no place for them.
        """
        return None

    def apply(self, layers: Layers) -> Layers | Sequence[Layers]:
        """Changes the layers, once those before them are rounded.

        A pass may return alternatives. The engine then rounds each, and keeps the one whose outputs
        have the least error.
        """
        return layers

    def tune(self, tuning: "Tuning") -> "Tuned":
        """Tunes the whole quantized model. It is called only if `needs.tuning` is set."""
        raise NotImplementedError(f"{self} sets Needs(tuning=True), and so must define tune")


Passes = tuple[Pass, ...]
# A method cannot weigh its tokens, or round its weights, in two ways.
_OF_ONE_PASS = "token_power", "more_batches", "rounding", "tuning"


def needs_of(passes: Sequence[Pass]) -> Needs:
    """Gives what all the passes need together.

    Raises:
      ValueError: if two of them do a job that only one can do.
    """
    together = {}
    for name, default in Needs._field_defaults.items():
        asking = [each for each in passes if getattr(each.needs, name) != default]
        if len(asking) > 1 and name in _OF_ONE_PASS:
            raise ValueError(f"a method takes only one of {asking[0]} and {asking[1]}")
        together[name] = max((getattr(each.needs, name) for each in asking), default=default)
    return Needs(**together)
