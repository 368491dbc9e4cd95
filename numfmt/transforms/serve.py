"""`transform`: a function of dense arrays, run on packed ones."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.emulation import accumulators
from numfmt.emulation import linear as emulated
from numfmt.lossless import Compressed
from numfmt.ops.activations import both_quantized, rounded_inputs
from numfmt.ops.choice import Implementation
from numfmt.ops.experts import by_group
from numfmt.ops.prepared import Prepared, prepare
from numfmt.ops.product import in_basis_of_codes, matmul, takes_quantized
from numfmt.quant import QArray, get_scheme, shaping
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Report
from numfmt.tracing.axes import Axes, axes_of
from numfmt.tracing.listing import coverage
from numfmt.tracing.matrices import Matmul, as_matmul, each_group, without_explicit_sharding
from numfmt.tracing.program import Program, is_packed, traced
from numfmt.tracing.rewriting import Rewriter, bound
from numfmt.tracing.substitutes import Along, Held, whole
from numfmt.tracing.walk import Product
from numfmt.transforms.laid_out import LaidOut
from numfmt.transforms.lora import Adapted, LowRank
from numfmt.transforms.quantized import WRONG_AXIS, MustDecode, Quantized, as_stack


def transform(
    function: Callable[..., Any],
    *,
    activations: SchemeLike | None = None,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
    accumulator: Any = None,
) -> "Transformed":
    """Run `function(params, ...)` on parameters that hold `QArray`s or lossless tensors.

    Their products go through `matmul`, and stacks and embeddings are indexed while packed. Any
    other use decodes. A product that has to decode its weight warns, and says why.

    Args:
      function: written for dense arrays. Its first argument is the parameters.
      activations: a scheme for the other operand of each such product.
      implementation: as in `matmul`.
      dtype: what the function takes a packed leaf for. By default the type of the dense
        parameters, or else of the other arguments.
      accumulator: sums each such product as `emulation.matmul` does: a card's name, an
        `Accumulator` or a format.

    Returns:
      A function with the same arguments, which also has `prepare` and `coverage`.

    Raises:
      ValueError: from that function, naming a product that cannot be rewritten, such as one that
        does not contract the axis of its weight's blocks.

    Examples:
      >>> import numfmt as nf
      >>> apply, x = lambda w, x: jnp.einsum("bi,ihd->bhd", x, w), jnp.ones((1, 32))
      >>> small = nf.quantize_tree(jnp.full((32, 2, 4), 3.0), "mxfp4", like=(apply, x))
      >>> float(transform(apply)(small, x)[0, 0, 0])
      96.0
    """
    return Transformed(function, activations, implementation, dtype, accumulator)


class Transformed:
    """A function that takes packed parameters. `transform` makes one."""

    def __init__(
        self,
        function: Callable[..., Any],
        activations: SchemeLike | None,
        implementation: Implementation | None,
        dtype: DTypeLike | None,
        accumulator: Any = None,
    ) -> None:
        if accumulator is not None and implementation is not None:
            raise ValueError("an accumulator is emulated, so it takes no implementation")
        self._accumulator = None if accumulator is None else accumulators.resolved(accumulator)
        self._function = function
        self._activations = None if activations is None else get_scheme(activations)
        self._implementation = implementation
        self._dtype = dtype
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, _, decoded = self._run(traced(self._function, args, kwargs, self._dtype))
        causes = {product.name: cause for product, cause in decoded.items()}
        for name, cause in causes.items():
            warnings.warn(f"{name} is decoded for its product: {cause}", stacklevel=2)
        return result

    def coverage(self, *args: Any, **kwargs: Any) -> Report:
        """Report how much of the function runs on packed weights. Nothing is computed.

        Args:
          *args: the function's arguments, with the parameters first.
          **kwargs: its keyword arguments.

        Returns:
          The shares of the `flops` and `bytes` that stay packed, and what is `left_alone`.
        """
        program = traced(self._function, args, kwargs, self._dtype)
        reached: list[Product] = []
        decoded: dict[Product, str] = {}

        def run(arrays: dict[int, Any]) -> None:
            _, packed, causes = self._run(program.with_leaves(arrays))
            reached.extend(packed)
            decoded.update(causes)

        def cause(product: Product) -> str:
            if product.weight is None:
                return "neither operand is a parameter"
            return decoded.get(product, "its weight is dense")

        jax.eval_shape(run, program.arrays)
        return coverage(program, reached, cause)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Lay out once, as `numfmt.prepare` does, each packed weight that the function uses whole.

        Args:
          *args: the function's arguments, with the parameters first.
          **kwargs: its keyword arguments.

        Returns:
          The parameters. They are for this function alone, and not for saving.
        """
        program = traced(self._function, args, kwargs, self._dtype)
        laid_out = {}
        for index, leaf in enumerate(program.leaves):
            axes = _axes_of_whole_use(program, index) if is_packed(leaf) else None
            if axes is not None:
                laid_out[index] = self._prepared(leaf, axes)
        return program.with_parameters(laid_out)

    def _prepared(self, leaf: Any, axes: Axes) -> Any:
        """Lay out one weight, or return it as it is if it is not stored along these axes."""
        if isinstance(leaf, Adapted):
            return Adapted(self._prepared(leaf.base, axes), leaf.adapter)
        matrices = _matrices(leaf, axes)
        if matrices is None or self._accumulator is not None:
            return leaf
        return LaidOut(prepare(matrices, self._implementation), leaf.shape, axes)

    def _run(self, program: Program) -> tuple[Any, list[Product], dict[Product, str]]:
        """Run the program on its packed leaves.

        Returns:
          Its result, the products that took a packed weight, and why each other one did not.
        """
        substitutes = {
            i: _substitute(leaf) for i, leaf in enumerate(program.leaves) if is_packed(leaf)
        }
        packed = [p for p in program.products if p.weight and p.weight.leaf in substitutes]
        if self._accumulator is not None and not any(p.flops for p in packed):
            raise ValueError("no product takes a packed weight; nf.emulate sums dense ones")
        reached: list[Product] = []
        decoded: dict[Product, str] = {}

        def handler(product: Product, operands: list[Any], _: None) -> tuple[jax.Array, None]:
            if isinstance(operands[product.side], Held):
                reached.append(product)
            elif self._activations is None and self._accumulator is None:
                return bound(product.eqn, operands)[0], None
            return without_explicit_sharding(
                functools.partial(multiplied, product), product, operands
            )

        def multiplied(product: Product, operands: list[Any]) -> tuple[jax.Array, None]:
            dtype = product.eqn.outvars[0].aval.dtype
            stack = _grouped(product, operands)
            if stack is not None:
                rows, _, group_sizes = operands[:3]
                y = by_group(lambda w, x: self._matmul(x, w), stack, rows, group_sizes)
                return y.astype(dtype), None
            form = as_matmul(product, operands)
            if dtype.itemsize > form.x.dtype.itemsize:
                form = form._replace(x=form.x.astype(jnp.float32))
            try:
                return form.finish(self._multiplied(form)), None
            except MustDecode as error:
                decoded[product] = str(error)
                return form.finish(self._densely(form)), None

        rewriter = Rewriter([p for p in packed if p.kind != "gather"], handler)
        result, _ = rewriter.run(program, substitutes, {})
        reached = [p for p in reached + rewriter.looked_up if p not in decoded]
        for product in packed:
            assert product.weight is not None
            if product not in reached and product not in decoded:
                cause = rewriter.decoded.get(product.weight.leaf)
                decoded[product] = cause or "the product takes something that is computed from it"
        served = {p.weight.leaf for p in reached if p.weight}
        for product, cause in decoded.items():  # a weight that is tied both ways must decode once
            if cause == WRONG_AXIS and product.weight and product.weight.leaf not in served:
                raise ValueError(f"cannot rewrite the product {product.name}: {cause}")
        return result, reached, decoded

    def _multiplied(self, form: Matmul) -> jax.Array:
        w: Any = form.weight
        if isinstance(w, LowRank):
            return self._multiplied(form._replace(weight=w.parts[0])) + w.change(form)
        return self._densely(form) if isinstance(w, Along) else w.multiplied(form, self._matmul)

    def _densely(self, form: Matmul) -> jax.Array:
        x = form.x if self._activations is None else rounded_inputs(form.x, self._activations, None)
        w = form.dense().astype(x.dtype)
        return x @ w if self._accumulator is None else emulated.linear(x, w, self._accumulator)

    def _matmul(self, x: jax.Array, w: Any) -> jax.Array:
        scheme = self._activations
        if self._accumulator is not None:
            return emulated.linear(x, w, self._accumulator, scheme)
        if scheme is None:
            return matmul(x, w, self._implementation)
        x, w = in_basis_of_codes(x, w)  # scales and rotations are there to ease this rounding
        if self._implementation is None and len(w.shape) == 2 and takes_quantized(scheme, w):
            return both_quantized(x, w, None, scheme)
        return matmul(rounded_inputs(x, scheme, None), w, self._implementation)


def _grouped(product: Product, operands: list[Any]) -> Prepared | None:
    """Return the weight of a ragged dot, if one launch of a kernel can do that product."""
    if product.kind != "ragged_dot" or product.eqn.outvars[0].aval.dtype != jnp.bfloat16:
        return None
    w = operands[1]
    if not (product.flops and isinstance(w, Held) and isinstance(w.substitute, LaidOut)):
        return None
    return w.substitute.groups(each_group(product, w))


def _substitute(leaf: Any) -> Any:
    """Wrap a parameter in the `Substitute` that flows through the program in its place."""
    if isinstance(leaf, Adapted):
        return LowRank.of(_substitute(leaf.base), leaf.adapter)
    if isinstance(leaf, Prepared | Compressed):
        return LaidOut.of(leaf)
    if isinstance(leaf, QArray):
        return Quantized(leaf)
    return leaf if is_packed(leaf) else whole(leaf)


def _axes_of_whole_use(program: Program, index: int) -> Axes | None:
    """Return a leaf's axes, if it is multiplied by, and every product takes it whole and alike."""
    uses = [use for use in program.products if use.weight and use.weight.leaf == index]
    is_cut = any(use.weight and use.weight.cut for use in uses)
    is_grouped = any(use.eqn.params.get("feature_group_count", 1) > 1 for use in uses)
    if is_cut or is_grouped or not any(use.flops for use in uses):
        return None
    axes = {axes_of(use, len(program.leaves[index].shape)) for use in uses}
    return axes.pop() if len(axes) == 1 else None


def _matrices(leaf: Any, axes: Axes) -> QArray | Compressed | None:
    """View a weight as `[..., inputs, outputs]`, if it is stored along these axes."""
    if isinstance(leaf, QArray) and set(shaping.quantized_axes(leaf)) == set(axes.inputs):
        return as_stack(leaf, list(axes.stack), list(axes.outputs)).mT
    if not isinstance(leaf, Compressed):
        return None
    own = LaidOut.of(leaf)
    assert isinstance(own.matrices, Compressed)
    if own.axes.stack != axes.stack:
        return None
    if axes.inputs == own.axes.inputs:
        return own.matrices
    return own.matrices.mT if axes.inputs == own.axes.outputs else None
