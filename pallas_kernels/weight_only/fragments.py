"""Operations on 32-bit words that each hold two bf16, as PTX and as plain references.

For a block of 16 columns of the tensor cores' left operand, thread `32 * warp + 4 * quad + lane`
has four registers. Register `2 * column_half + row_half` holds row `16 * warp + 8 * row_half +
quad` at columns `8 * column_half + 2 * lane` and the next.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.threads import THREADS, by_thread, instruction, look_up, map_words

_BY_ROW = plgpu.Layout.WGMMA.reduce(1)
Word = jax.Array | int
Operation = Literal["mul", "sub"]
# Ampere has no product or difference of bf16 pairs, only this. Adding -0 changes nothing.
_PAIRWISE = {
    "mul": "mov.b32 fixed, 0x80008000; fma.rn.bf16x2 $0, $1, both, fixed;",
    "sub": "mov.b32 fixed, 0xBF80BF80; fma.rn.bf16x2 $0, both, fixed, $1;",
}


class Term(NamedTuple):
    """For each of the four blocks, words by row and the half of them that holds the operand."""

    operation: Operation
    operands: Sequence[tuple[jax.Array, int]]


def load_by_thread(ref: Any, start: int, count: int = 4) -> jax.Array:
    """`count` consecutive words for each thread."""
    return plgpu.load(ref.at[pl.ds(start, THREADS * count)], layout=by_thread(count))


def load_by_row(ref: Any, start: int) -> jax.Array:
    """A word for each of the 64 rows."""
    return plgpu.load(ref.at[pl.ds(start, 64)], layout=_BY_ROW, optimized=False)


class Ptx:
    """The instructions themselves."""

    @staticmethod
    def pairwise(operation: Operation, a: jax.Array, b: Word) -> jax.Array:
        ptx = f"{{ .reg .b32 both, fixed; mov.b32 both, $2; {_PAIRWISE[operation]} }}"
        return _on_words(ptx, a, b)

    @staticmethod
    def permute(low: Word, high: Word, selectors: Word) -> jax.Array:
        """Byte `i` of the result is the one of these eight that nibble `i` names.

        A nibble's high bit fills the byte with its sign instead.
        """
        return _on_words("prmt.b32 $0, $1, $2, $3;", low, high, selectors)

    @staticmethod
    def widen_e4m3(words: jax.Array, half: int) -> jax.Array:
        """The two E4M3 bytes in one half of each word."""
        ptx = f"""{{ .reg .b16 h0, h1; .reg .b32 both; .reg .f32 f0, f1; mov.b32 {{h0, h1}}, $1;
            cvt.rn.f16x2.e4m3x2 both, h{half}; mov.b32 {{h0, h1}}, both;
            cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.rn.bf16x2.f32 $0, f1, f0; }}"""
        return _on_words(ptx, words)

    @staticmethod
    def look_up(table: Any, indices: jax.Array) -> jax.Array:
        return look_up(table, indices, False, _layout_of(indices))

    @staticmethod
    def assemble(values: Sequence[jax.Array], terms: Sequence[Term]) -> jax.Array:
        """The bf16 `[64, 64]` of `values[register][4 * thread + block]`, after each term.

        Sixteen `values` are read as `values[4 * block + register][thread]`.
        """
        count = len(values)
        rows = [words for term in terms for words, _ in term.operands]
        result = plgpu.ShapeDtypeStruct((64, 64), jnp.bfloat16, layout=plgpu.Layout.WGMMA)

        @plgpu.inline_mgpu(arg_types=tuple(map(_layout_of, [*values, *rows])), return_type=result)
        def build(_: Any, *arrays: Any) -> Any:
            pair = ir.VectorType.get((2,), ir.BF16Type.get())
            registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((64, 64)), object)
            for index, (block, register) in enumerate(np.ndindex(4, 4)):
                value = vector.extract(arrays[index % count].registers.item(), [], [index // count])
                for number, term in enumerate(terms):
                    operand = arrays[count + 4 * number + block].registers.flat[register % 2]
                    half = term.operands[block][1]
                    ptx = f"""{{ .reg .b16 h0, h1; .reg .b32 both, fixed; mov.b32 {{h0, h1}}, $2;
                        mov.b32 both, {{h{half}, h{half}}}; {_PAIRWISE[term.operation]} }}"""
                    value = instruction(ptx, value, llvm.bitcast(value.type, operand))
                registers.flat[index] = llvm.bitcast(pair, value)
            return mgpu.FragmentedArray(
                _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
            )

        return build(*values, *rows)


class Plain:
    """The references of `Ptx`, for the interpreter, which runs no PTX and flushes subnormals."""

    @staticmethod
    def pairwise(operation: Operation, a: jax.Array, b: Word) -> jax.Array:
        a, b = (x.view(jnp.bfloat16) for x in (a, jnp.full(a.shape, b, jnp.uint32)))
        return _apply(operation, a, b).view(jnp.uint32)

    @staticmethod
    def permute(low: Word, high: Word, selectors: Word) -> jax.Array:
        low, high, selectors = (jnp.asarray(x, jnp.uint32) for x in (low, high, selectors))
        picked = []
        for i in (selectors >> 4 * place for place in range(4)):
            byte = jnp.where(i & 4 == 0, low, high) >> 8 * (i & 3) & 0xFF
            picked.append(jnp.where(i & 8 == 0, byte, (byte >> 7) * 0xFF))
        return jnp.asarray(sum(byte << 8 * place for place, byte in enumerate(picked)))

    @staticmethod
    def widen_e4m3(words: jax.Array, half: int) -> jax.Array:
        pairs = (words >> 16 * half).astype(jnp.uint16).view(jnp.float8_e4m3fn)
        return pairs.astype(jnp.bfloat16).view(jnp.uint32)

    @staticmethod
    def look_up(table: Any, indices: jax.Array) -> jax.Array:
        return look_up(table, indices, True)

    @staticmethod
    def assemble(values: Sequence[jax.Array], terms: Sequence[Term]) -> jax.Array:
        words = jnp.stack(values)
        if len(values) == 16:
            words = words.reshape(4, 4, THREADS).transpose(1, 2, 0)
        weights = words.view(jnp.bfloat16).reshape(2, 2, 4, 8, 4, 4, 2)
        weights = weights.transpose(2, 1, 3, 5, 0, 4, 6).reshape(64, 4, 16)
        for term in terms:
            halves = [words.view(jnp.bfloat16)[half::2] for words, half in term.operands]
            weights = _apply(term.operation, weights, jnp.stack(halves, 1)[..., None])
        return weights.reshape(64, 64)


def _apply(operation: Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    bits, wide, b = a.view(jnp.uint16), a.astype(jnp.float32), b.astype(jnp.float32)
    if operation == "sub":
        return (wide - b).astype(jnp.bfloat16)
    with_one = (bits | 0x3F80).view(jnp.bfloat16).astype(jnp.float32)
    subnormal = (with_one - jnp.sign(with_one)) * (b * 2.0**-126)
    return jnp.where(bits & 0x7F80 == 0, subnormal, wide * b).astype(jnp.bfloat16)


def _layout_of(words: jax.Array) -> Any:
    return by_thread(words.size // THREADS) if words.size >= THREADS else _BY_ROW


def _on_words(ptx: str, *operands: Word) -> jax.Array:
    arrays = [x for x in operands if not isinstance(x, int)]
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.uint32, layout=_layout_of(arrays[0]))

    def one_word(*words: Any) -> Any:
        given = iter(words)
        return instruction(
            ptx,
            *(mgpu.c(x, words[0].type) if isinstance(x, int) else next(given) for x in operands),
        )

    @plgpu.inline_mgpu(arg_types=tuple(map(_layout_of, arrays)), return_type=result)
    def each_word(_: Any, *fragments: Any) -> Any:
        return map_words(one_word, fragments)

    return each_word(*arrays)
