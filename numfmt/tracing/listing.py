"""A function's products as a table, and the share of them that something reached."""

from collections.abc import Callable, Collection
from typing import Any

from numfmt.reporting import Parts, Record, Report, Rows, Table
from numfmt.tracing.program import Program, traced
from numfmt.tracing.walk import Product


class Products(Rows):
    def _parts(self) -> Parts:
        def cells(row: Record) -> list[str]:
            shapes = ("x".join(map(str, shape)) or "-" for shape in (row.lhs, row.rhs, row.result))
            return [row.name, row.kind, *shapes, str(row.repeats), f"{row.flops:,}"]

        headers = ["Product", "Kind", "Left", "Right", "Result", "Repeats", "FLOPs"]
        yield Table(headers, map(cells, self), left=2)


class Coverage(Report):
    def _parts(self) -> Parts:
        flops, size = f"{self.flops:.1%}", f"{self.bytes:.1%}"
        yield f"Reached {flops} of the products' FLOPs, and {size} of the parameters' bytes."
        if self.left_alone:
            yield Table(["Left alone", "Why"], self.left_alone.items(), left=2)


def products(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Rows:
    """List the dots, convolutions, ragged dots and row gathers of `function(*args)`.

    The first argument is the parameters. A product that takes one of them has its path for a name,
    and any other has its name scope and position. Nothing is computed.

    Returns:
      A row for each: `name`, `kind`, `parameter` (a path, or None), the shapes `lhs`, `rhs` and
      `result`, `repeats` over scans and devices, and `flops` for all of those.

    Examples:
      >>> import jax.numpy as jnp
      >>> (row,) = products(lambda p, x: x @ p["w"].T, {"w": jnp.ones((8, 4))}, jnp.ones((2, 4)))
      >>> row.name, row.flops
      ('w', 128)
    """
    program = traced(function, args, kwargs)
    return Products(
        Record(
            name=each.name,
            kind=each.kind,
            parameter=each.weight and program.paths[each.weight.leaf],
            lhs=each.eqn.invars[0].aval.shape,
            rhs=each.eqn.invars[1].aval.shape,
            result=each.eqn.outvars[0].aval.shape,
            repeats=each.repeats,
            flops=each.flops,
        )
        for each in program.products
    )


def coverage(
    program: Program, reached: Collection[Product], why: Callable[[Product], str]
) -> Report:
    """Bytes are counted as if every parameter were dense."""
    avals = enumerate(program.avals[: len(program.paths)])
    sizes = {leaf: aval.size * aval.dtype.itemsize for leaf, aval in avals if aval is not None}
    leaves = {each.weight.leaf for each in reached if each.weight}
    return Coverage(
        flops=sum(p.flops for p in reached) / max(sum(p.flops for p in program.products), 1),
        bytes=sum(sizes[leaf] for leaf in leaves) / max(sum(sizes.values()), 1),
        left_alone={each.name: why(each) for each in program.products if each not in reached},
    )
