"""Loads the kernels, and calls them from JAX."""

import ctypes
import functools
import math
import os
import struct
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from numfmt.native import build
from numfmt.native.launch import per_device, varying_like

_KERNELS = (
    "matmul",
    "column_sums",
    "amax",
    "quantize",
    "cast_maxima",
    "cast_codes",
    "attention",
    "self_attention",
    "attention_gradients",
    "rms_norm",
    "scaled_matmul",
    "accumulate",
    "int16_matmul",
    "cholesky",
    "triangular_solve",
    "rounding_trials",
)
_OFF = "NUMFMT_NATIVE is off"
# As in csrc/runtime/call.h. XLA describes the arrays that it passes; these serve calls on the host.
TYPE_NUMBERS = {
    "int8": 2,
    "int32": 4,
    "uint8": 6,
    "uint16": 7,
    "uint32": 8,
    "float16": 10,
    "float32": 11,
    "bfloat16": 16,
}


class Library(NamedTuple):
    instruction_set: str
    lanes: int  # 32-bit values in a vector
    handle: ctypes.CDLL


@functools.cache
def _load() -> Library | str:
    wanted = os.environ.get("NUMFMT_NATIVE", "").lower()
    if wanted == "off":
        return _OFF
    if wanted and wanted not in build.INSTRUCTION_SETS:
        choices = ", ".join(build.INSTRUCTION_SETS)
        raise ValueError(f"NUMFMT_NATIVE is {wanted!r}; unset it, or use {choices} or off")
    try:
        loaded = ctypes.CDLL(str(build.built(wanted or None)))
    except build.BuildError as error:
        return f"the native kernels are missing: {error}"
    except OSError as error:  # such as a folder from which nothing may run
        return f"the native kernels do not load ({error}); set NUMFMT_CACHE to another folder"
    for name in (f"numfmt_{kernel}" for kernel in _KERNELS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(loaded[name]), platform="cpu")
    loaded.numfmt_instruction_set.restype = ctypes.c_char_p
    return Library(loaded.numfmt_instruction_set().decode(), loaded.numfmt_lanes(), loaded)


def library() -> Library:
    if isinstance(loaded := _load(), str):
        raise ValueError(loaded)
    return loaded


def why_not(warn: bool = False) -> str | None:
    """Why there are no kernels, if there are none. The first call may build them."""
    if not isinstance(loaded := _load(), str):
        return None
    if warn and loaded != _OFF:
        _say_once(loaded)
    return loaded


@functools.cache
def _say_once(obstacle: str) -> None:
    warnings.warn(f"numfmt runs several times slower on this CPU, as {obstacle}", stacklevel=2)


def call(
    kernel: str,
    results: Any,
    operands: Sequence[Any],
    settings: Sequence[Any],
    vmap_method: str = "sequential",
    aliases: dict[int, int] | None = None,
) -> Any:
    """An operand of None is an empty array. Settings are integers and floats of 32 bits."""
    library()
    arrays = [np.zeros(0, np.uint8) if each is None else each for each in operands]
    run = jax.ffi.ffi_call(
        f"numfmt_{kernel}", results, vmap_method=vmap_method, input_output_aliases=aliases
    )
    return per_device(run, *varying_like(arrays, arrays), settings=packed_settings(settings))


def call_on_host(
    kernel: str, arrays: Sequence[bytes | np.ndarray], settings: Sequence[int]
) -> None:
    """On this thread. The last of the contiguous `arrays` is the result."""
    views = [np.frombuffer(a, np.uint8) if isinstance(a, bytes) else a for a in arrays]
    descriptions = b"".join(map(described, views))
    packed = packed_settings(settings).tobytes()
    function = getattr(library().handle, f"numfmt_{kernel}_on_host")
    function.restype = ctypes.c_char_p
    if refused := function(descriptions, len(views), packed, len(packed)):
        raise ValueError(f"a numfmt kernel was given the wrong type or size for {refused.decode()}")


def described(array: np.ndarray) -> bytes:
    """The `Array` of csrc/runtime/call.h that stands for a contiguous array."""
    *leading, rows, middle, columns = 1, 1, 1, *array.shape
    shape = math.prod(leading), rows, middle, columns
    number = TYPE_NUMBERS.get(array.dtype.name, 0)
    return struct.pack("Q6q", array.ctypes.data, number, array.itemsize, *shape)


def packed_settings(settings: Sequence[Any]) -> np.ndarray:
    words = [np.float32(s).view(np.int32) if isinstance(s, float) else s for s in settings]
    return np.array(words, np.int32)
