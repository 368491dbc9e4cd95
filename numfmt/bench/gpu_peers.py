"""`matmul` and the training recipes as a user calls them on a GPU, against cuBLAS bf16."""

import functools
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.autotune import sweeps, tuning
from numfmt.autotune.sweeps import Sweep
from numfmt.autotune.trials import Trial, save_problem
from numfmt.ops import matmul, prepare
from numfmt.ops.backends import weight_kernels
from numfmt.ops.gpu.kernel import Workload
from numfmt.training import Recipe, dot_general, presets

WEIGHTS = {kernel.name: kernel for kernel in weight_kernels.TUNED}
RECIPES: dict[str, Recipe] = {
    "fp8_forward": presets.DelayedScaling(),
    "fp8_training": presets.DelayedScaling(),
    "fp8_block": presets.BlockScaling(),
    "mxfp8_training": presets.MXFP8Scaling(),
    "mxfp4_training": presets.MXFP4Scaling(),
    "nvfp4_training": presets.NVFP4Scaling(),
}
_TRAINING = Workload(8192, 8192, rows=(1024, 8192), calls=2)
_STEP_TOLERANCE = 2.0**-5


def cases(rehearse: bool) -> list[str]:
    """Name what is timed."""
    return ["mxfp4", "fp8_forward"] if rehearse else [*WEIGHTS, *RECIPES]


def timed(name: str, rehearse: bool) -> list[dict[str, Any]]:
    """Time one of `cases`. A rehearsal runs on the interpreter."""
    with tempfile.TemporaryDirectory() as folder:

        def problem(*parts: Any) -> Path:
            return save_problem(Path(folder, secrets.token_hex(8)), *parts)

        sweep = (_serving if name in WEIGHTS else _training)(name, problem, rehearse)
        return sweeps.run([sweep], sweeps.speedups, 1 if rehearse else 3)


def _serving(name: str, problem: Callable[..., Path], rehearse: bool) -> Sweep:
    kernel = WEIGHTS[name]
    workload = kernel.workloads[0]._replace(rows=(1, 16, 2048), calls=8)
    workload = tuning.REHEARSAL if rehearse else workload
    implementation = "interpret" if rehearse else None
    xs, w, expected = tuning.fresh_problem(kernel, workload)
    dense = kernel.dense(w).astype(jnp.bfloat16)
    forms: dict[Any, Any] = {
        None: (
            functools.partial(matmul, implementation=implementation),
            prepare(w, implementation),
        ),
        ("cuBLAS bf16", "x @ w"): (_dense, dense),
        ("cuBLAS bf16", "x @ w.T"): (_transposed, dense.T),
    }
    trials = {
        key: Trial(form, problem(xs, own, expected), kernel.tolerance, workload.calls)
        for key, (form, own) in forms.items()
    }
    return Sweep(name, (workload.inputs, workload.outputs), workload.rows, trials)


def _training(name: str, problem: Callable[..., Path], rehearse: bool) -> Sweep:
    workload = tuning.REHEARSAL if rehearse else _TRAINING
    inputs, outputs, rows, calls = workload
    keys = jax.random.split(jax.random.key(secrets.randbits(31)), 3)
    shapes = (max(rows), inputs), (max(rows), outputs), (inputs, outputs)
    x, dy, w = (jax.random.normal(*each, jnp.bfloat16) for each in zip(keys, shapes, strict=True))
    xs = [(x[:count], dy[:count]) for count in rows]

    def problem_of(reference: Any, w: jax.Array) -> Path:
        run = jax.jit(functools.partial(passes, name, reference))
        return problem(xs, w, [run(given, w) for given in xs])

    xla = functools.partial(by_recipe, name, "xla")
    as_xla = problem_of(xla, w)
    forms: dict[Any, Any] = {
        None: (functools.partial(by_recipe, name, "interpret" if rehearse else None), as_xla),
        ("XLA, same recipe", ""): (xla, as_xla),
        ("cuBLAS bf16", "x @ w"): (_dense, problem_of(_dense, w)),
        ("cuBLAS bf16", "x @ w.T"): (_transposed, problem_of(_transposed, w.T)),
    }
    trials = {
        key: Trial(functools.partial(passes, name, product), path, _STEP_TOLERANCE, calls)
        for key, (product, path) in forms.items()
    }
    return Sweep(name, (inputs, outputs), rows, trials)


def passes(name: str, product: Callable[..., jax.Array], given: tuple, w: jax.Array) -> Any:
    """Run a product, and its gradients unless the case is of the forward pass alone."""
    x, dy = given
    if name == "fp8_forward":
        return product(x, w)
    y, pull_back = jax.vjp(product, x, w)
    return y, pull_back(dy)


def by_recipe(name: str, implementation: Any, x: jax.Array, w: jax.Array) -> Any:
    """Multiply under one of `RECIPES`, with all its casts."""
    options: Any = {"state": RECIPES[name].init_dot(), "implementation": implementation}
    update = name == "fp8_forward"  # `jax.vjp` takes only a frozen state
    y, state = dot_general(x, w, (((1,), (0,)), ((), ())), update=update, **options)
    return (y, state.lhs.latest_amax, state.rhs.latest_amax) if update else y


def _dense(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w


def _transposed(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w.T
