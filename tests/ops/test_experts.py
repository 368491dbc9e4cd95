"""Experts through the grouped kernel: behind `ragged_dot`, and in a model."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import numfmt as nf
from numfmt.llm.config import Experts
from numfmt.llm.layers.block import MixtureOfExperts
from numfmt.nn import QuantizedLinear
from numfmt.ops.gpu import first_use, tuning_record
from tests.support import normal, relative_error

SIZES = np.array([3, 0, 17, 1], np.int32)  # and two rows that no group takes


def ragged(w, x, sizes):
    return lax.ragged_dot(x, w.mT, sizes)


@pytest.fixture
def operands():
    q = nf.stack([nf.quantize(normal(70, 300, seed=i), "int4") for i in range(4)])
    return q, jnp.asarray(normal(23, 300), jnp.bfloat16)


def exact(q, x):
    owners = np.repeat(np.arange(4), SIZES)
    y = np.einsum("rk,rnk->rn", np.float64(x)[:21], np.float64(nf.dequantize(q))[owners])
    return np.pad(y, [(0, 2), (0, 0)])


@pytest.mark.usefixtures("no_race")
@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param("interpret", marks=pytest.mark.kernel),
        pytest.param("pallas", marks=pytest.mark.gpu),
    ],
)
def test_ragged_dot_is_one_launch_that_copies_no_weights(operands, implementation):
    (q, x), run = operands, nf.transform(ragged, implementation=implementation)
    w = run.prepare(q, x, SIZES)
    traced = jax.jit(run).trace(w, x, SIZES)
    program = str(traced.jaxpr)
    assert program.count("mpmd_map[") == 1 and "u32[2,2,2176]" not in program
    assert relative_error(traced.lower().compile()(w, x, SIZES), exact(q, x)) < 2**-7


@pytest.mark.kernel
def test_other_back_ends_and_gradients_read_the_same_stack(operands):
    q, x = operands
    w = nf.transform(ragged, implementation="interpret").prepare(q, x, SIZES)
    run = nf.transform(ragged, implementation="xla")
    y, pull_back = jax.vjp(lambda x: run(w, x, SIZES), x)
    assert relative_error(y, exact(q, x)) < 2**-7
    expected = jax.grad(lambda x: ragged(nf.dequantize(q), x, SIZES).sum())(x.astype("f4"))
    assert relative_error(pull_back(jnp.ones_like(y))[0], expected) < 2**-7


@pytest.mark.kernel
def test_a_models_experts_take_the_grouped_form(monkeypatch):
    def model(implementation):
        def linear(inputs, outputs, use_bias, stack=None):
            if stack is None:
                return nnx.Linear(inputs, outputs, use_bias=False, rngs=nnx.Rngs(0))
            q = nf.stack(
                [nf.quantize(normal(outputs, inputs, seed=i) / 8, "int8") for i in range(stack)]
            )
            return QuantizedLinear(
                nf.prepare(q.mT, implementation), jnp.asarray(normal(stack, outputs))
            )

        return MixtureOfExperts(config, Experts(4, 2, 64), linear)

    config = types.SimpleNamespace(
        hidden_size=32, mlp_bias=True, activation="silu", gated=True, fused_mlp=False
    )
    x = jnp.asarray(normal(2, 5, 32), jnp.bfloat16)
    grouped, in_turn = model("interpret"), model("xla")
    assert (
        relative_error(nnx.jit(lambda m: m(x))(grouped), nnx.jit(lambda m: m(x))(in_turn)) < 2**-7
    )

    monkeypatch.setattr(tuning_record, "why_no_kernels", lambda: None)
    monkeypatch.setattr(first_use, "why_not", lambda *_: None)
    program = str(jax.make_jaxpr(lambda m: m(x))(grouped))
    launches = re.findall(r"grid=\((.*?)\)", program)
    assert launches and set(launches) == {"5,"}  # all five tiles of rows at once
