"""Attention in float64, written out with NumPy, and the cases that back ends are checked on."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import numfmt as nf
from tests.support import normal, relative_error


def in_float64(
    query,
    key,
    value,
    bias=0.0,
    mask=True,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=2**30,
    key_value_seq_lengths=2**30,
    local_window_size=(2**30, 2**30),
    query_offset=0,
    soft_cap=None,
    heads_first=False,
):
    q, k, v = (np.asarray(x).astype(np.float64) for x in (query, key, value))
    if not heads_first:
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    k, v = (x.repeat(q.shape[2] // x.shape[1], 1) for x in (k, v))
    scores = q.swapaxes(1, 2) @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    scores = (soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + bias
    offset, queries, keys = (
        np.reshape(each, (-1, 1, 1, 1))
        for each in (query_offset, query_seq_lengths, key_value_seq_lengths)
    )
    row, column = np.arange(q.shape[1])[:, None], np.arange(k.shape[2])
    age = row + offset - column
    left, right = local_window_size
    seen = mask & (column < keys) & (age <= left) & (-age <= (0 if is_causal else right))
    scores = np.where(seen, scores, -1e300)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v * (row < queries)).swapaxes(1, 2)


def stored(x, how):
    """`how` is a dtype, a scheme, or a function that packs an array."""
    if isinstance(how, type):
        return jnp.asarray(x, how)
    return how(x) if callable(how) else nf.quantize(x, how)


@dataclasses.dataclass(frozen=True)
class Case:
    """Two sequences, with two heads of keys."""

    keys: object
    values: object
    length: int
    positions: int
    width: int = 32
    shared: int = 3
    options: dict = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def operands(self):
        heads = (2, self.positions) if self.options.get("heads_first") else (self.positions, 2)
        k, v = normal(2, 2, *heads, self.width, seed=1) * np.exp(normal(2, 2, *heads, 1) / 2)
        query = normal(2, self.length, 2 * self.shared, self.width, seed=2)
        return query, stored(k, self.keys), stored(v, self.values)

    def check(self, implementation):
        attend = functools.partial(
            nf.dot_product_attention, implementation=implementation, **self.options
        )
        expected = in_float64(*self.operands, **self.options)
        assert relative_error(jax.jit(attend)(*self.operands), expected) < 2e-6


def causal(*offsets, **options):
    return {"is_causal": True, "query_offset": np.array(offsets), **options}


def masks(*shape, **options):
    mask = normal(*shape, seed=4) > -0.5
    mask[..., 0, :] = False  # so the first query sees nothing
    return {"bias": normal(*shape[1:], seed=3), "mask": mask, **options}


RAGGED = {"query_seq_lengths": np.array([70, 9]), "key_value_seq_lengths": np.array([20, 131])}
# Between them: both forms of the kernel, each decoder, and each option.
CASES = {
    "decode": Case("int8", "int4", 1, 600, 64, options=causal(599, 300, heads_first=True)),
    "prefill": Case(np.float32, "fp8", 70, 150, options=causal(80, 3, soft_cap=3.0)),
    "windowed decode": Case(
        "nvfp4", np.float32, 2, 530, 80, 2, causal(520, 100, local_window_size=(270, 0), soft_cap=9)
    ),
    "ragged prefill": Case(
        "mxfp4", jnp.bfloat16, 70, 131, options={**RAGGED, "local_window_size": (5, 40)}
    ),
    "masked decode": Case("q8_0", "mxfp6", 2, 70, 40, 2, masks(2, 1, 2, 70, scale=0.3)),
    "masked prefill": Case(np.float16, "fp8-tensor", 9, 140, 12, options=masks(1, 6, 9, 140)),
    "rotated": Case(
        lambda x: nf.ptq.rotated(x, "nf4"), nf.Scheme("e5m2", block=16), 1, 65, 32, 4, causal(64, 0)
    ),
    "unscaled": Case("fp16", "bf16", 3, 5, 16, 1),
}
