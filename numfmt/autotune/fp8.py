"""The FP8 training kernels on a GPU. Each trial is a forward product with both casts."""

import functools
import secrets
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.autotune.sweeps import Shape, Sweep, Workload, dense_product, transposed_product
from numfmt.autotune.trials import Trial, save_problem
from numfmt.ops import Choice
from numfmt.training import BlockScaling, DelayedScaling, Recipe, dot_general, products
from pallas_kernels.fp8.config import Config

ON_GPU = Workload(((8192, 8192), (2048, 2048)), rows=(1024, 8192), calls=2)
REHEARSAL = Workload(((128, 128),), rows=(128,), calls=1, interpret=True)
_TOLERANCE = 2.0**-4  # the tensor cores' own accumulator keeps about 14 bits
_XLA = Choice("xla", "the reference")
_DELAYED = DelayedScaling()


def for_tuning(workload: Workload, folder: Path) -> list[Sweep]:
    two_step = [Config()] if workload.interpret else [Config(), Config(wide=False), Config(band=2)]
    fused = [Config(fused=True)]
    sweeps = []
    for shape in workload.shapes:
        tensor = _trials(_DELAYED, two_step + fused, shape, workload, folder)
        unfused = {key: tensor[key] for key in [None, *two_step]}
        block = _trials(BlockScaling(), two_step[:2], shape, workload, folder)
        named = {"fp8_forward": tensor, "fp8_two_step": unfused, "fp8_block": block}
        sweeps += [Sweep(name, shape, workload.rows, trials) for name, trials in named.items()]
    return sweeps


def against_peers(workload: Workload, folder: Path) -> list[Sweep]:
    shape = workload.shapes[0]
    xs, w = _operands(shape, workload)
    fp8 = save_problem(folder / "fp8", xs, w, [_as_a_user("xla", x, w) for x in xs])
    exact = [jnp.matmul(x, w, preferred_element_type=jnp.float32) for x in xs]
    ours = functools.partial(_as_a_user, "interpret" if workload.interpret else None)
    forms: dict[Any, Any] = {
        None: (ours, fp8),
        ("XLA FP8", ""): (functools.partial(_as_a_user, "xla"), fp8),
        ("cuBLAS bf16", "x @ w"): (dense_product, save_problem(folder / "w", xs, w, exact)),
        ("cuBLAS bf16", "x @ w.T"): (
            transposed_product,
            save_problem(folder / "w.T", xs, w.T, exact),
        ),
    }
    trials = {key: Trial(f, path, _TOLERANCE, workload.calls) for key, (f, path) in forms.items()}
    return [Sweep("fp8_forward", shape, workload.rows, trials)]


def _trials(
    recipe: Recipe, configs: list[Config], shape: Shape, workload: Workload, folder: Path
) -> dict[Any, Trial]:
    xs, w = _operands(shape, workload)
    expected = [jax.jit(functools.partial(_forward, recipe, _XLA))(x, w) for x in xs]
    problem = save_problem(folder / f"{type(recipe).__name__}{shape}", xs, w, expected)
    kernels = {
        c: Choice("interpret" if workload.interpret else "pallas", "tried", c) for c in configs
    }
    return {
        key: Trial(functools.partial(_forward, recipe, choice), problem, _TOLERANCE, workload.calls)
        for key, choice in [(None, _XLA), *kernels.items()]
    }


def _operands(shape: Shape, workload: Workload) -> tuple[list[jax.Array], jax.Array]:
    x_key, w_key = jax.random.split(jax.random.key(secrets.randbits(31)))
    x = jax.random.normal(x_key, (max(workload.rows), shape[0]), jnp.bfloat16)
    return [x[:rows] for rows in workload.rows], jax.random.normal(w_key, shape, jnp.bfloat16)


def _forward(recipe: Recipe, choice: Choice, x: jax.Array, w: jax.Array) -> Any:
    options = products.Options((x.dtype,) * 3, True, choice, choice)
    y, _, *counts = products.product(x, w, None, recipe.init_dot(), options)
    return y, list(jnp.concatenate(counts) + 1)  # as scalars, so that each is judged alone


def _as_a_user(implementation: Any, x: jax.Array, w: jax.Array) -> Any:
    options: Any = {"state": _DELAYED.init_dot(), "implementation": implementation}
    y, state = dot_general(x, w, (((1,), (0,)), ((), ())), **options)
    return y, state.lhs.latest_amax, state.rhs.latest_amax
