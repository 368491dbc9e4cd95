"""A JAX function of one thread's registers, emitted instruction by instruction.

Mosaic takes minutes to infer layouts for thousands of operations, has no shift past 31, and may
fuse a product with a sum. Here every float operation rounds once, as it is written.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

THREADS = 128  # in a warpgroup
# By a function's name, what `per_thread` emits in place of its body.
_EMITTERS: dict[str, Callable[..., np.ndarray]] = {}


def by_thread(count: int) -> Any:
    """The layout of a vector in which each thread holds `count` neighbours."""
    return plgpu.Layout.WG_STRIDED((THREADS * count,), vec_size=count)


def thread_index() -> jax.Array:
    return plgpu.layout_cast(jax.lax.broadcasted_iota(jnp.uint32, (THREADS,), 0), by_thread(1))


def thread_zeros() -> jax.Array:
    """Mosaic fails to lower a constant in the layout of one word a thread."""
    return thread_index() >> 7


def instruction(ptx: str, *words: Any) -> Any:
    return llvm.inline_asm(words[0].type, list(words), ptx, "=r" + ",r" * len(words))


def emitted_as(emit: Callable[..., np.ndarray]) -> Callable[[Callable], Callable]:
    """Give a function instructions of its own. Its body is then only for the interpreter.

    `emit` takes and returns arrays of MLIR values, in the shapes of the function's arrays.
    """

    def register(function: Callable) -> Callable:
        _EMITTERS[function.__name__] = emit
        return jax.jit(function)

    return register


def for_each(ptx: str) -> Callable[..., np.ndarray]:
    """Make an emitter that applies some PTX to each element of its broadcast operands."""

    def emit(*operands: np.ndarray) -> np.ndarray:
        each = np.broadcast(*operands)
        return objects([instruction(ptx, *words) for words in each]).reshape(each.shape)

    return emit


def map_words(function: Callable[..., Any], fragments: Sequence[Any]) -> Any:
    registers = np.empty_like(fragments[0].registers)
    for index in np.ndindex(registers.shape):
        vectors = [fragment.registers[index] for fragment in fragments]
        lanes = range(ir.VectorType(vectors[0].type).shape[0])
        words = [function(*(vector.extract(v, [], [lane]) for v in vectors)) for lane in lanes]
        registers[index] = vector.from_elements(vectors[0].type, words)
    return mgpu.FragmentedArray(_registers=registers, _layout=fragments[0].layout, _is_signed=False)


def look_up(table: Any, indices: jax.Array, interpret: bool, layout: Any = None) -> jax.Array:
    """`table[indices]`, for words in shared memory. By default the indices lie `by_thread`."""
    if interpret:
        return table[...][indices]
    layout = layout or by_thread(indices.size // THREADS)
    result = plgpu.ShapeDtypeStruct(indices.shape, jnp.uint32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout), return_type=result)
    def gather(_: Any, table: Any, indices: Any) -> Any:
        def load(index: Any) -> Any:
            return memref.load(table, [arith.index_castui(ir.IndexType.get(), index)])

        return map_words(load, [indices])

    return gather(table, indices)


def largest_among_neighbours(words: jax.Array, count: int, interpret: bool) -> jax.Array:
    """Give each thread the largest of the words that its run of `count` threads holds, one each."""
    if interpret:
        return words.reshape(-1, count).max(1).repeat(count)
    result = plgpu.ShapeDtypeStruct(words.shape, jnp.uint32, layout=by_thread(1))

    def in_a_warp(word: Any) -> Any:
        for stage in range(count.bit_length() - 1):
            word = arith.maxui(word, mgpu.utils.shfl_bfly(word, 1 << stage))
        return word

    @plgpu.inline_mgpu(arg_types=(by_thread(1),), return_type=result)
    def shuffled(_: Any, words: Any) -> Any:
        return map_words(in_a_warp, [words])

    return shuffled(words)


def as_bytes(words: jax.Array, interpret: bool) -> jax.Array:
    """View words that lie `by_thread` as bytes. Mosaic has no bitcast that changes the width."""
    if interpret:
        return words.view(jnp.uint8)
    count = words.size // THREADS
    result = plgpu.ShapeDtypeStruct((4 * words.size,), jnp.uint8, layout=by_thread(4 * count))

    @plgpu.inline_mgpu(arg_types=(by_thread(count),), return_type=result)
    def viewed(_: Any, words: Any) -> Any:
        narrow = ir.VectorType.get((4 * count,), ir.IntegerType.get_signless(8))
        registers = objects([vector.bitcast(narrow, words.registers.item())])
        layout = by_thread(4 * count).to_mgpu()
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=False)

    return viewed(words)


def per_thread(
    function: Callable[..., Sequence[Any]], *arrays: jax.Array, run: int = 1, interpret: bool
) -> list[jax.Array]:
    """`function` of each thread's share of the uint32 `arrays`.

    A scalar is the same in all threads. Of 128 values each thread has one, as a scalar. Of more,
    they take turns at `run` neighbours, and each has a vector. Results are flat, by thread.
    """
    shares = [() if a.size <= THREADS else (a.size // THREADS,) for a in arrays]
    runs = [run if share else 1 for share in shares]
    if interpret:
        dealt = [
            a.reshape(-1, THREADS, n).swapaxes(0, 1).reshape(THREADS, *share)
            if a.ndim
            else jnp.full(THREADS, a)
            for a, share, n in zip(arrays, shares, runs, strict=True)
        ]
        with jax.enable_x64(False):
            return [result.reshape(-1) for result in jax.vmap(function)(*dealt)]

    with jax.enable_x64(False):  # Every value is one register.
        traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, jnp.uint32) for s in shares))
    layouts = tuple(
        plgpu.Layout.WG_STRIDED(a.shape, vec_size=n) if a.ndim else plgpu.Layout.WG_SPLAT(())
        for a, n in zip(arrays, runs, strict=True)
    )
    types = [
        plgpu.ShapeDtypeStruct((THREADS * out.size,), jnp.uint32, layout=by_thread(out.size))
        for out in traced.out_avals
    ]

    @plgpu.inline_mgpu(arg_types=layouts, return_type=types)
    def emitted(_: Any, *fragments: Any) -> list[Any]:
        words = [_words(f).reshape(share) for f, share in zip(fragments, shares, strict=True)]
        return [_fragment(result) for result in _evaluated(traced.jaxpr, words)]

    return emitted(*arrays)


def objects(values: Sequence[Any]) -> np.ndarray:
    """Make a vector of MLIR values, which NumPy would otherwise try to look into."""
    return np.fromiter(values, object, len(values))


def _words(fragment: Any) -> np.ndarray:
    if not fragment.shape:
        return fragment.registers
    lanes = range(fragment.layout.vec_size)
    return objects([vector.extract(v, [], [i]) for v in fragment.registers.flat for i in lanes])


def _fragment(words: np.ndarray) -> Any:
    joined = vector.from_elements(ir.VectorType.get((words.size,), _word()), list(words.flat))
    layout = by_thread(words.size).to_mgpu()
    return mgpu.FragmentedArray(_registers=objects([joined]), _layout=layout, _is_signed=False)


def _word() -> Any:
    return ir.IntegerType.get_signless(32)


def _constants(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.int32).flat
    return objects([mgpu.c(int(each), _word()) for each in bits]).reshape(values.shape)


def _ptx(opcode: str) -> Callable[..., Any]:
    return lambda *words: instruction(
        f"{opcode} {', '.join(f'${i}' for i in range(len(words) + 1))};", *words
    )


def _compare(predicate: str) -> Callable[..., Any]:
    return functools.partial(arith.cmpi, getattr(arith.CmpIPredicate, predicate))


# A float lives in a register as its bits.
_FLOAT = {
    **{name: _ptx(f"{name}.rn.f32") for name in ("add", "sub", "mul", "div")},
    **{name: _ptx(f"{name}.f32") for name in ("abs", "neg", "min")},
}
_UNSIGNED = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "min": arith.minui,
    "max": arith.maxui,
    "population_count": llvm.intr_ctpop,
    "shift_left": _ptx("shl.b32"),
    "shift_right_logical": _ptx("shr.u32"),
    "convert_element_type": lambda flag: arith.extui(_word(), flag),
    "select_n": lambda which, false, true: arith.select(which, true, false),
    **{name: _compare(name) for name in ("eq", "ne")},
    **{name: _compare(f"u{name}") for name in ("lt", "le", "gt", "ge")},
}
_BY_CONSTANT = {"shift_left": arith.shli, "shift_right_logical": arith.shrui}  # which LLVM can fold


def _evaluated(jaxpr: Any, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each value is an array of MLIR values."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(x: Any) -> np.ndarray:
        return _constants(np.array(x.val, x.aval.dtype)) if hasattr(x, "val") else values[x]

    for equation in jaxpr.eqns:
        operands = [read(x) for x in equation.invars]
        if emit := _EMITTERS.get(equation.params.get("name")):
            results = [emit(*operands)]
        elif equation.primitive.name == "jit":
            results = _evaluated(equation.params["jaxpr"].jaxpr, operands)
        else:
            results = [_applied(equation, operands)]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _is_short_constant(count: Any) -> bool:
    made_by = getattr(count.owner, "opview", count.owner)
    return isinstance(made_by, arith.ConstantOp) and 0 <= ir.IntegerAttr(made_by.value).value < 32


def _applied(equation: Any, operands: list[np.ndarray]) -> np.ndarray:
    name, params, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    match name:
        case "iota":
            return _constants(np.indices(shape, np.uint32)[params["dimension"]])
        case "reshape" | "squeeze" | "bitcast_convert_type":
            return operands[0].reshape(shape)
        case "convert_element_type" if equation.invars[0].aval.dtype != bool:
            return operands[0]  # a weak type
        case "slice":
            bounds = params["start_indices"], params["limit_indices"]
            return operands[0][tuple(map(slice, *bounds, params["strides"] or [1] * len(shape)))]
        case "transpose":
            return operands[0].transpose(params["permutation"])
        case "concatenate":
            return np.concatenate(operands, params["dimension"])
        case "broadcast_in_dim":
            added = [
                axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]
            ]
            return np.broadcast_to(np.expand_dims(operands[0], tuple(added)), shape)
        case "reduce_max" | "reduce_sum":
            combine = arith.maxui if name == "reduce_max" else arith.addi
            last = np.moveaxis(operands[0], params["axes"][0], -1).reshape(math.prod(shape), -1)
            return objects([functools.reduce(combine, row) for row in last]).reshape(shape)
    last = equation.invars[-1]
    arithmetic = last.aval.dtype == jnp.float32 and name != "select_n"
    operation = (_FLOAT if arithmetic else _UNSIGNED)[name]
    if name in _BY_CONSTANT and all(map(_is_short_constant, operands[-1].flat)):
        operation = _BY_CONSTANT[name]
    each = zip(*(np.broadcast_to(x, shape).flat for x in operands), strict=True)
    return objects([operation(*words) for words in each]).reshape(shape)
