"""Encoding, quantizing and decoding archives, each against its peers."""

from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from numfmt.bench.comparisons import Comparison, Form, compared, has, jitted
from numfmt.checkpoints.archive.records import crc32
from numfmt.formats import encode
from numfmt.lossless import archive
from numfmt.quant import quantize

# qwix's name for the elements, and its tile along the contracted axis.
IN_QWIX = {
    "fp8": (jnp.float8_e4m3fn, None),
    "int8": (jnp.int8, None),
    "int4": (jnp.int4, 128),
    "nvfp4": ("nvfp4", 16),
    "mxfp4": ("mxfp4", 32),
    "mxfp8": ("mxfp8", 32),
    "nf4": ("nf4", 64),
}


def conversions(w: jax.Array, rounds: int) -> list[Comparison]:
    host = np.asarray(w)
    casts = {
        "ml_dtypes": {"": Form(lambda: host.astype(ml_dtypes.float8_e4m3fn))},
        "astype": {"": jitted(lambda w: w.astype(jnp.float8_e4m3fn), w)},
    }
    rows = compared("float32 to E4M3 codes", jitted(lambda w: encode(w, "e4m3"), w), casts, rounds)
    if has("qwix"):
        qwix = {"qwix": {"": jitted(lambda w: qwix_quantize(w, "nvfp4", 1), w)}}
        rows += compared("nvfp4 quantize", jitted(lambda w: quantize(w, "nvfp4"), w), qwix, rounds)
    return rows + (_archives(host.astype(jnp.bfloat16), rounds) if has("zipnn") else [])


def qwix_quantize(w: jax.Array, name: str, axis: int) -> Any:
    import qwix

    element, tile = IN_QWIX[name]
    tiled = {axis: tile} if tile else {}
    return qwix.quantize(w, element, channelwise_axes=[1 - axis], tiled_axes=tiled)


def _archives(w: np.ndarray, rounds: int) -> list[Comparison]:
    """In memory, on one thread each, and in the same pieces."""
    import torch

    with mock.patch.object(torch.jit, "script"):  # ZipNN's scripts serve only its lossy mode
        from zipnn import ZipNN

    zipnn = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    theirs = [zipnn.compress(bytearray(piece.tobytes())) for piece in archive.pieces(w)]
    ours = [(*archive.encode(piece), piece.shape, piece.dtype) for piece in archive.pieces(w)]

    def decode_ours() -> None:
        for code, parts, shape, dtype in ours:
            for part in parts:
                crc32(part)  # a reader of files checks these; ZipNN has no checksum
            archive.decode(code, parts, shape, dtype)

    def decode_theirs() -> None:
        for coded in theirs:
            zipnn.decompress(coded)

    def bits(parts: list[bytes]) -> str:
        return f"at {8 * sum(map(len, parts)) / w.size:.2f} bits"

    work = f"archive decoding, {bits([part for _, parts, *_ in ours for part in parts])}"
    return compared(work, Form(decode_ours), {"ZipNN": {bits(theirs): Form(decode_theirs)}}, rounds)
