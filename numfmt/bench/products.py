"""`matmul` against dense products, torch and qwix, with weights that come from memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.bench.comparisons import Comparison, Form, compared, has, jitted, threads
from numfmt.bench.ops import IN_QWIX, qwix_quantize
from numfmt.lossless import compress
from numfmt.lossless.naming import Lossless, Storage
from numfmt.ops import matmul, prepare
from numfmt.quant import get_scheme, quantize
from numfmt.quant.platforms import likely_platform
from numfmt.quant.qarray import leaf_bytes

PREFILL_ROWS = 512
_FEW_ROWS = 2, 4, 8, 16
_ROTATED_BYTES = 18  # for each weight of the matrix; at 4096x4096, several times any L3 cache
_TORCH_GROUP = 128


class Products:
    """The peers' operands for one `[out, in]` matrix, which every scheme's comparisons share."""

    def __init__(self, w: jax.Array, rounds: int) -> None:
        self.w, self.rounds = w, rounds
        self.with_torch = has("torch") and likely_platform(w) == "cpu"
        self.x = jnp.asarray(np.random.default_rng(1).standard_normal((PREFILL_ROWS, len(w)), "f4"))
        self._dense = functools.cache(self._dense_forms)

    def of(self, scheme: Storage) -> list[Comparison]:
        stored: Any
        if isinstance(scheme, Lossless):
            stored, four_bits = compress(self.w.astype(jnp.bfloat16), scheme.layout), False
        else:
            stored, four_bits = quantize(self.w, scheme), scheme.element.bits == 4
        weights = self._copies(prepare(stored.T))
        in_qwix = next((name for name in IN_QWIX if get_scheme(name) == scheme), None)
        found = []
        for rows in 1, *_FEW_ROWS[: None if four_bits else 1]:
            peers = dict(self._dense(rows, "float32"))
            if four_bits and self.with_torch:
                peers["torch"] = {"INT4": self._torch_int4(rows)}
            if rows == 1 and has("qwix") and in_qwix:
                peers["qwix"] = self._qwix(in_qwix)
            work = f"{scheme.name} matmul, {rows} row{'s' * (rows > 1)}"
            found += compared(work, _chain(matmul, self.x[:rows], weights), peers, self.rounds)
        for dtype in "float32", "bfloat16":
            work = f"{scheme.name} matmul, {PREFILL_ROWS} rows" + " of bf16" * (dtype != "float32")
            ours = _chain(matmul, self.x.astype(dtype), weights[:1])
            found += compared(work, ours, self._dense(PREFILL_ROWS, dtype), self.rounds)
        return found

    def _dense_forms(self, rows: int, dtype: str) -> dict[str, dict[str, Form]]:
        x, w = self.x[:rows].astype(dtype), self.w
        if rows == PREFILL_ROWS and dtype == "float32":
            return {"dense": {"float32, XLA": _chain(jnp.matmul, x, [w.T])}}
        if rows == PREFILL_ROWS and self.with_torch:
            return {"torch": {"bf16": self._torch_dense(rows)}}
        if rows == PREFILL_ROWS:
            return {"dense": {"bf16, XLA": _chain(jnp.matmul, x, [w.T.astype(dtype)])}}
        forms = {"bf16, ours": _chain(matmul, x, self._packed_bf16)}
        if self.with_torch:
            forms["bf16, torch"] = self._torch_dense(rows)
        if rows == 1:  # XLA's fastest reader, for the bandwidth; or on a GPU, its fastest product
            plain = w if likely_platform(w) == "cpu" else w.astype(jnp.bfloat16)
            transposed = _chain(
                lambda x, w: (w @ x[0].astype(w.dtype))[None], x, self._copies(plain)
            )
            forms[f"{plain.dtype}, XLA"] = transposed
        return {"dense": forms}

    @functools.cached_property
    def _packed_bf16(self) -> list[Any]:
        return self._copies(prepare(quantize(self.w, "bf16").T))

    @functools.cached_property
    def _torch_weights(self) -> tuple[list[Any], list[Any]]:
        import torch

        torch.set_num_threads(threads())
        size = len(self.w)
        dense = torch.from_numpy(np.array(self.w)).bfloat16()
        codes = torch.randint(16, (size, size), dtype=torch.int32)
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        terms = torch.rand(size // _TORCH_GROUP, size, 2, dtype=torch.bfloat16)
        small = [(packed.clone(), terms.clone()) for _ in range(2 * _ROTATED_BYTES)]
        return [dense.clone() for _ in range(_ROTATED_BYTES // 2)], small

    def _torch_dense(self, rows: int) -> Form:
        import torch

        x, weights = (
            self._torch_rows(rows),
            self._torch_weights[0][: 1 if rows == PREFILL_ROWS else None],
        )
        return _in_turn(
            lambda w: torch.nn.functional.linear(x, w), weights, weights[0].nbytes * (rows == 1)
        )

    def _torch_int4(self, rows: int) -> Form:
        import torch

        x, product = self._torch_rows(rows), torch.ops.aten._weight_int4pack_mm_for_cpu
        return _in_turn(lambda w: product(x, w[0], _TORCH_GROUP, w[1]), self._torch_weights[1], 0)

    def _torch_rows(self, rows: int) -> Any:
        import torch

        return torch.from_numpy(np.array(self.x[:rows])).bfloat16()  # float32 is ten times slower

    def _qwix(self, name: str) -> dict[str, Form]:
        import qwix

        def product(axis: int) -> Form:
            w = jax.jit(qwix_quantize, static_argnums=(1, 2))(
                self.w if axis else self.w.T, name, axis
            )
            return jitted(
                lambda x, w: qwix.dot_general(x, w, (((1,), (axis,)), ((), ()))), self.x[:1], w
            )

        return {"[in, out]": product(0), "[out, in]": product(1)}

    def _copies(self, w: Any) -> list[Any]:
        count = max(round(_ROTATED_BYTES * self.w.size / leaf_bytes(w)), 1)
        return [jax.tree.map(jnp.copy, w) for _ in range(count)]


def _chain(product: Callable[..., jax.Array], x: jax.Array, weights: list[Any]) -> Form:
    """One jitted call that multiplies by each weight in turn, as a model does."""
    step = jax.jit(lambda x, w: (product(x, w) * x.shape[1] ** -0.5).astype(x.dtype))
    run = jitted(lambda x, weights: functools.reduce(step, weights, x), x, weights).run
    return Form(run, len(weights), leaf_bytes(weights[0]) * (len(x) == 1))


def _in_turn(product: Callable[[Any], Any], weights: list[Any], nbytes: int) -> Form:
    def run() -> None:
        for w in weights:
            product(w)

    return Form(run, len(weights), nbytes)
