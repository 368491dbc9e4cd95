"""Registers of a wgmma's left operand, built from 32-bit words that each hold two bf16.

For a block of 16 columns, thread `32 * warp + 4 * quad + lane` has four registers. Register
`2 * column_half + row_half` holds row `16 * warp + 8 * row_half + quad` at columns
`8 * column_half + 2 * lane` and the next.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

_THREADS = 128
_BY_ROW = plgpu.Layout.WGMMA.reduce(1)


def _by_thread(count: int) -> Any:
    return plgpu.Layout.WG_STRIDED((_THREADS * count,), vec_size=count)


def load_by_thread(ref: Any, start: int, count: int) -> jax.Array:
    """`count` consecutive words for each thread."""
    return plgpu.load(ref.at[pl.ds(start, _THREADS * count)], layout=_by_thread(count))


def load_by_row(ref: Any, start: int) -> jax.Array:
    """A word for each of the 64 rows."""
    return plgpu.load(ref.at[pl.ds(start, 64)], layout=_BY_ROW, optimized=False)


def scaled(values: Sequence[jax.Array], factors: Sequence[jax.Array]) -> jax.Array:
    """The bf16 `[64, 64]` product of values and the factors of their blocks.

    `values[register][4 * thread + block]` is a pair of values, which may be subnormal.
    Half `block // 2` of `factors[block % 2][row]` is a factor.
    """
    result = plgpu.ShapeDtypeStruct((64, 64), jnp.bfloat16, layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(_by_thread(4),) * 4 + (_BY_ROW,) * 2, return_type=result)
    def multiply(_: Any, *arrays: Any) -> Any:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((64, 64)), object)
        for index, (block, column_half, row_half) in enumerate(np.ndindex(4, 2, 2)):
            value = vector.extract(arrays[2 * column_half + row_half].registers.item(), [], [block])
            factor = llvm.bitcast(word, arrays[4 + block % 2].registers.flat[row_half])
            half = "hi" if block // 2 else "lo"
            ptx = f"""{{ .reg .b16 lo, hi; .reg .b32 both; mov.b32 {{lo, hi}}, $2;
                mov.b32 both, {{{half}, {half}}}; mul.rn.bf16x2 $0, $1, both; }}"""
            product = llvm.inline_asm(word, [value, factor], ptx, "=r,r,r")
            registers.flat[index] = llvm.bitcast(pair, product)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return multiply(*values, *factors)


def scaled_plain(values: Sequence[jax.Array], factors: Sequence[jax.Array]) -> jax.Array:
    """The twin of `scaled` for the interpreter, which runs no PTX and flushes subnormals."""
    halves = jnp.stack(values).view(jnp.uint16).reshape(2, 2, 4, 8, 4, 4, 2)
    halves = halves.transpose(2, 1, 3, 5, 0, 4, 6).reshape(64, 4, 16)
    factor = jnp.stack(factors).view(jnp.bfloat16).reshape(2, 64, 2).transpose(1, 2, 0)
    factor = factor.reshape(64, 4, 1).astype(jnp.float32)
    with_one = (halves | 0x3F80).view(jnp.bfloat16).astype(jnp.float32)
    subnormal = with_one - jnp.sign(with_one)  # times 2^126
    product = jnp.where(
        halves & 0x7F80 == 0,
        subnormal * (factor * 2.0**-126),
        halves.view(jnp.bfloat16).astype(jnp.float32) * factor,
    )
    return product.astype(jnp.bfloat16).reshape(64, 64)
