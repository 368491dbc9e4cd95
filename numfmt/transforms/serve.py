"""`transform`: a function of dense arrays, run on packed ones."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.lossless import Compressed
from numfmt.ops.activations import both_quantized, rounded_inputs
from numfmt.ops.choice import Implementation
from numfmt.ops.experts import by_group
from numfmt.ops.prepared import Prepared, prepare
from numfmt.ops.product import in_basis_of_codes, matmul, takes_quantized
from numfmt.quant import QArray, get_scheme, shaping
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Report
from numfmt.tracing.axes import axes_of
from numfmt.tracing.listing import coverage
from numfmt.tracing.matrices import Matmul, as_matmul, each_group, without_explicit_sharding
from numfmt.tracing.program import Program, is_packed, traced
from numfmt.tracing.rewriting import Rewriter, bound
from numfmt.tracing.substitutes import Along, Held, whole
from numfmt.tracing.walk import Product
from numfmt.transforms.laid_out import LaidOut
from numfmt.transforms.lora import Adapted, LowRank
from numfmt.transforms.quantized import WRONG_AXIS, Quantized, Unfit, as_stack


def transform(
    function: Callable[..., Any],
    *,
    activations: SchemeLike | None = None,
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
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
    return Transformed(function, activations, implementation, dtype)


class Transformed:
    """What `transform` returns."""

    def __init__(self, function: Any, activations: Any, implementation: Any, dtype: Any) -> None:
        self._function, self._implementation, self._dtype = function, implementation, dtype
        self._activations = None if activations is None else get_scheme(activations)
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, _, decoded = self._run(traced(self._function, args, kwargs, self._dtype))
        for name, cause in {product.name: cause for product, cause in decoded.items()}.items():
            warnings.warn(f"{name} is decoded for its product: {cause}", stacklevel=2)
        return result

    def coverage(self, *args: Any, **kwargs: Any) -> Report:
        """The shares of the `flops` and `bytes` that stay packed, and what is `left_alone`."""
        program, found = traced(self._function, args, kwargs, self._dtype), list[Any]()
        abstract = {i: a for i, a in enumerate(program.leaves) if program.avals[i] is not None}

        def run(arrays: dict[int, Any]) -> None:
            leaves = [*map(arrays.get, range(len(program.leaves)), program.leaves)]
            found.extend(self._run(dataclasses.replace(program, leaves=leaves))[1:])

        jax.eval_shape(run, abstract)
        reached, decoded = found
        plain = ["neither operand is a parameter", "its weight is dense"]
        return coverage(program, reached, lambda p: decoded.get(p, plain[bool(p.weight)]))

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """The parameters, with each weight that is used whole laid out once, as by `prepare`.

        They are for this function alone, and not for saving.
        """
        program, laid_out = traced(self._function, args, kwargs, self._dtype), {}
        for index, leaf in enumerate(program.leaves):
            uses = [p for p in program.products if p.weight and p.weight.leaf == index]
            if is_packed(leaf) and not any(p.weight and p.weight.cut for p in uses):
                axes = {axes_of(product, len(leaf.shape)) for product in uses}
                grouped = any(p.eqn.params.get("feature_group_count", 1) > 1 for p in uses)
                if (
                    len(axes) == 1
                    and None not in axes
                    and not grouped
                    and any(p.flops for p in uses)
                ):
                    laid_out[index] = self._prepared(leaf, axes.pop())
        return program.with_parameters(laid_out)

    def _prepared(self, leaf: Any, axes: Any) -> Any:
        if isinstance(leaf, Adapted):
            return Adapted(self._prepared(leaf.base, axes), leaf.adapter)
        if isinstance(leaf, QArray) and {*shaping.quantized_axes(leaf)} == {*axes.inputs}:
            w = as_stack(leaf, [*axes.stack], [*axes.outputs]).mT
        elif (
            isinstance(leaf, Compressed)
            and (own := LaidOut.of(leaf)).axes.stack == axes.stack
            and axes.inputs in own.axes[1:]
        ):
            w = own.matrices if axes.inputs == own.axes.inputs else own.matrices.mT  # type: ignore[union-attr, assignment]
        else:
            return leaf
        return LaidOut(prepare(w, self._implementation), leaf.shape, axes)

    def _run(self, program: Program) -> tuple[Any, list[Product], dict[Product, str]]:
        """The result, the products that took a packed weight, and why each other one did not."""
        substitutes = {
            i: _substitute(leaf) for i, leaf in enumerate(program.leaves) if is_packed(leaf)
        }
        packed = [p for p in program.products if p.weight and p.weight.leaf in substitutes]
        reached: list[Product] = []
        decoded: dict[Product, str] = {}

        def handler(product: Product, operands: list[Any], _: None) -> tuple[jax.Array, None]:
            if isinstance(operands[product.side], Held):
                reached.append(product)
            elif self._activations is None:
                return bound(product.eqn, operands)[0], None
            return without_explicit_sharding(
                functools.partial(multiplied, product), product, operands
            )

        def multiplied(product: Product, operands: list[Any]) -> tuple[jax.Array, None]:
            dtype = product.eqn.outvars[0].aval.dtype
            if (stack := _grouped(product, operands)) is not None:
                y = by_group(lambda w, x: self._matmul(x, w), stack, *operands[:3:2])
                return y.astype(dtype), None
            form = as_matmul(product, operands)
            wide = dtype.itemsize > form.x.dtype.itemsize
            form = form._replace(x=form.x.astype(jnp.float32)) if wide else form
            try:
                return form.finish(self._multiplied(form)), None
            except Unfit as error:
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
        return x @ form.dense().astype(x.dtype)

    def _matmul(self, x: jax.Array, w: Any) -> jax.Array:
        if (scheme := self._activations) is None:
            return matmul(x, w, self._implementation)
        x, w = in_basis_of_codes(x, w)  # scales and rotations are there to ease this rounding
        if self._implementation is None and len(w.shape) == 2 and takes_quantized(scheme, w):
            return both_quantized(x, w, None, scheme)
        return matmul(rounded_inputs(x, scheme, None), w, self._implementation)


def _grouped(product: Product, operands: list[Any]) -> Prepared | None:
    """The weight of a ragged dot that one launch of a kernel can do."""
    if product.kind != "ragged_dot" or product.eqn.outvars[0].aval.dtype != jnp.bfloat16:
        return None
    w = operands[1]
    if not (product.flops and isinstance(w, Held) and isinstance(w.substitute, LaidOut)):
        return None
    return w.substitute.groups(each_group(product, w))


def _substitute(leaf: Any) -> Any:
    if isinstance(leaf, Adapted):
        return LowRank.of(_substitute(leaf.base), leaf.adapter)
    if isinstance(leaf, Prepared | Compressed):
        return LaidOut.of(leaf)
    return Quantized(leaf) if isinstance(leaf, QArray) else leaf if is_packed(leaf) else whole(leaf)
