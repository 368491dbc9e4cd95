"""What a client tells the engine: where its blocks are, and what folds into what."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from numfmt.quant import QArray, Scheme, dequantize
from numfmt.tracing.axes import Axes

if TYPE_CHECKING:
    from numfmt.calibration.results import BlockResult
    from numfmt.calibration.tuning import Student

Tensors = dict[str, Any]  # arrays or `QArray`s, by name
Stream = Any  # a pytree: one batch, as it enters or leaves a block
GroupKey = tuple[int, int]  # the numbers of a block and of a group in it


class Fold(NamedTuple):
    """Says how the operation before a layer takes back a scale on that layer's inputs.

    Attributes:
      producer: the name of a norm's gain, or of a weight, whose outputs give those inputs, each
        times something that does not depend on it.
      bias: the name of the producer's bias, if it has one.
      sources: for each input, the producer's output that it comes from. By default its own number.
      head: the length of the runs of those outputs that are all mixed alike, so that a rotation of
        each run can be folded too. It is 1 if there are none.
      plus_one: whether the norm multiplies by one plus its stored gain.
      readers: the names of dense tensors whose last axis meets the same inputs, such as a router.
    """

    producer: str
    bias: str | None = None
    sources: np.ndarray | None = None
    head: int = 1
    plus_one: bool = False
    readers: tuple[str, ...] = ()


class Group(NamedTuple):
    """The weights of a block that read one input.

    Attributes:
      weights: their names.
      axes: for each, how it is a stack of matrices.
      fold: where a scale on the input goes, or None.
      keeps_scales: whether the weights may hold such a scale themselves, if there is no fold.
      may_rotate: whether they may rotate their inputs as they run.
      fused: whether they are served as one matrix, and so must share any tensor scale.
      makes_up_for: which earlier errors a correction removes. `"block"` is the error of the block's
        output, to which this group's is the last thing added; `"inputs"` is that of its own inputs.
      routed: whether it is a stack whose rows change places when the layers before it are rounded.
      scan: the number and the length of a scan that runs over the stack's first axis, or None.
      keeps_inputs: whether its inputs take so much work that they are worth keeping, for the later
        passes over its block. It must run once, on a row for each of those of an array `stream`.
    """

    weights: tuple[str, ...]
    axes: tuple[Axes, ...]
    fold: Fold | None = None
    keeps_scales: bool = False
    may_rotate: bool = True
    fused: bool = False
    makes_up_for: Literal["block", "inputs"] | None = None
    routed: bool = False
    scan: tuple[int, int] | None = None
    keeps_inputs: bool = False

    def matrices(self, tensors: Tensors) -> jax.Array:
        """Gives float32 `[matrices, outputs, inputs]`, with the layers' outputs side by side."""
        each = zip(self.weights, self.axes, strict=True)
        parts = [axes.matrices(jnp.asarray(tensors[name], jnp.float32)) for name, axes in each]
        return jnp.concatenate(parts, 1)

    def heights(self, tensors: Tensors) -> list[int]:
        """Gives each layer's number of outputs."""
        each = zip(self.weights, self.axes, strict=True)
        return [axes.sizes(tensors[name].shape)[1] for name, axes in each]

    def shape(self, tensors: Tensors) -> tuple[int, int, int]:
        """Gives the shape of `matrices`."""
        count, _, width = self.axes[0].sizes(tensors[self.weights[0]].shape)
        return count, sum(self.heights(tensors)), width


class Block(NamedTuple):
    """A part of a network that is calibrated on the outputs of the quantized parts before it.

    Attributes:
      apply: `apply(tensors, stream)` gives the next stream. It is a pytree, so that blocks which
        are alike share their compilations.
      tensors: its parameters, as they are stored.
      groups: in the order in which they run.
      dtype: the type in which `apply` takes every tensor; by default, each one's own.
      quick: whether its groups' float32 products may be as coarse as those of `ptq.products`.
    """

    apply: jax.tree_util.Partial
    tensors: Tensors
    groups: Sequence[Group]
    dtype: DTypeLike | None = None
    quick: bool = False

    def dense(self, tensors: Tensors) -> Tensors:
        """Gives some of its tensors, which may have been changed, as `apply` takes them."""

        def one(name: str, tensor: Any) -> jax.Array:
            dtype = self.dtype or self.tensors[name].dtype
            if isinstance(tensor, QArray):
                return dequantize(tensor, dtype)
            return jnp.asarray(tensor).astype(dtype)

        return {name: one(name, tensor) for name, tensor in tensors.items()}


class Precisions(NamedTuple):
    """What to round to.

    Attributes:
      schemes: by group. A group that has none stays dense.
      activations: the scheme of each quantized layer's inputs, or None.
      static: whether those inputs get one calibrated scale.
    """

    schemes: Mapping[GroupKey, Scheme]
    activations: Scheme | None = None
    static: bool = False


class Network(abc.ABC):
    """A function as a chain of blocks, with the batches to calibrate it on.

    Attributes:
      blocks: each may be made only when it is wanted.
      hessian_bytes: about how much memory the Hessians that are held at once may take.
      sequential: whether each group always sees the rounded outputs of all those before it. If not,
        groups share a pass over the batches unless a correction needs them in turn.
      has_gradients: whether the blocks can be differentiated in reverse.
      has_input_gradients: whether the first block can be, with respect to its input too.
    """

    blocks: Sequence[Block]
    hessian_bytes: float = 2**30
    sequential: bool = True
    has_gradients: bool = True
    has_input_gradients: bool = True

    @abc.abstractmethod
    def inputs(self, more: int) -> list[Stream]:
        """Gives the batches, and then `more` for each that the network writes itself."""

    @abc.abstractmethod
    def output_gradient(self, output: Stream, batch: int, robust: bool) -> Stream:
        """Gives a gradient at the last output, whose expected square is the loss's Hessian."""

    @abc.abstractmethod
    def student(
        self, results: Sequence["BlockResult"], ends: Tensors, activations: Scheme | None
    ) -> "Student":
        """Gives the quantized network, for a pass that tunes all of it."""

    @staticmethod
    def examples_in(stream: Stream) -> int | None:
        """Gives the count of examples in a batch, if the rows of one may have like gradients.

        Errors that such rows share add up, as where a network averages over positions. With None,
        each row counts alone.
        """
        return None

    def each_batch(
        self, function: Callable[..., Any], shared: Any, *batches: Sequence[Any]
    ) -> Iterator[Any]:
        """Gives `function(shared, ...)` for each batch. `batches` has a list for each argument."""
        return (function(shared, *batch) for batch in zip(*batches, strict=True))
