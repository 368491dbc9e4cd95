"""The training kernels on a GPU. A trial has all the casts, and its gradients if it takes any."""

import functools
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.autotune.sweeps import Shape, Sweep, Workload, dense_product, transposed_product
from numfmt.autotune.trials import Trial, save_problem
from numfmt.ops import Choice
from numfmt.training import Recipe, counters, dot_general, presets, products
from numfmt.training.arrangements import Pair
from numfmt.training.backends import Backends
from pallas_kernels.fp8.config import Config

RECIPES: dict[str, Recipe] = {
    "fp8_forward": presets.DelayedScaling(),
    "fp8_training": presets.DelayedScaling(),
    "fp8_block": presets.BlockScaling(),
    "mxfp8_training": presets.MXFP8Scaling(),
    "nvfp4_training": presets.NVFP4Scaling(),
}
ON_GPU = Workload(((8192, 8192), (2048, 2048)), rows=(1024, 8192), calls=2, kinds=(*RECIPES,))
REHEARSAL = Workload(((128, 128),), (128,), calls=1, kinds=("fp8_forward",), interpret=True)
TOLERANCE = 2.0**-4  # the tensor cores' own accumulator keeps about 14 bits
XLA = Choice("xla", "the reference")


def for_tuning(workload: Workload, folder: Path) -> list[Sweep]:
    name, sweeps = "interpret" if workload.interpret else "pallas", []
    for kind, shape in ((kind, shape) for kind in workload.kinds for shape in workload.shapes):
        xs, w = operands(shape, workload.rows)
        expected = [jax.jit(functools.partial(step, kind, XLA))(x, w) for x in xs]
        problem = save_problem(folder / f"{kind}{shape}", xs, w, expected)
        choices = {None: XLA} | {c: Choice(name, "tried", c) for c in _candidates(kind, workload)}
        trials = {
            key: Trial(functools.partial(step, kind, choice), problem, TOLERANCE, workload.calls)
            for key, choice in choices.items()
        }
        sweeps.append(Sweep(kind, shape, workload.rows, trials))
    return sweeps


def against_peers(workload: Workload, folder: Path) -> list[Sweep]:
    shape, sweeps = workload.shapes[0], []
    xs, w = operands(shape, workload.rows)

    def problem(kind: str, reference: Any, w: jax.Array) -> Path:
        run = jax.jit(functools.partial(_passes, kind, reference))
        return save_problem(folder / secrets.token_hex(8), xs, w, [run(x, w) for x in xs])

    for kind in workload.kinds:
        xla = functools.partial(_as_a_user, kind, "xla")
        ours = functools.partial(_as_a_user, kind, "interpret" if workload.interpret else None)
        by_recipe = problem(kind, xla, w)
        forms: dict[Any, Any] = {
            None: (ours, by_recipe),
            ("XLA, same recipe", ""): (xla, by_recipe),
            ("cuBLAS bf16", "x @ w"): (dense_product, problem(kind, dense_product, w)),
            ("cuBLAS bf16", "x @ w.T"): (
                transposed_product,
                problem(kind, transposed_product, w.T),
            ),
        }
        trials = {
            key: Trial(functools.partial(_passes, kind, product), path, TOLERANCE, workload.calls)
            for key, (product, path) in forms.items()
        }
        sweeps.append(Sweep(kind, shape, workload.rows, trials))
    return sweeps


def operands(shape: Shape, rows: Sequence[int]) -> tuple[list[tuple], jax.Array]:
    """For each count of rows, the activations and the result's gradient; and the weight."""
    keys = jax.random.split(jax.random.key(secrets.randbits(31)), 3)
    shapes = (max(rows), shape[0]), (max(rows), shape[1]), shape
    x, dy, w = (jax.random.normal(*each, jnp.bfloat16) for each in zip(keys, shapes, strict=True))
    return [(x[:count], dy[:count]) for count in rows], w


def step(kind: str, choice: Choice, given: tuple, w: jax.Array) -> Any:
    """The products, and the counts as scalars, so that each is judged alone."""
    (x, dy), state = given, RECIPES[kind].init_dot()
    backends = Backends(family=None if choice == XLA else kind, kernels=choice, named=True)
    x_type, w_type = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (x, w))
    options = products.ProductOptions(x_type, w_type, x.dtype, True, backends, backends)

    def forward(x: jax.Array, w: jax.Array, probe: Any) -> tuple[tuple, list]:
        y, probe, *counts = products.product(x, w, probe, state, Pair(), options)
        return (y, probe), counts

    if kind == "fp8_forward":
        results, counts = forward(x, w, None)
    else:
        probe = jnp.zeros((counters.SIZE, 1), jnp.float32)
        (y, _), pull_back, counts = jax.vjp(forward, x, w, probe, has_aux=True)
        dx, dw, seen = pull_back((dy, probe))
        results, counts = (y, dx, dw), [*counts, seen[:, 0]]
    return results, list(jnp.concatenate(counts) + 1)


def _candidates(kind: str, workload: Workload) -> list[Config]:
    if workload.interpret or not kind.startswith("fp8"):
        return [Config()]
    return [Config(), Config(wide=False), Config(band=2)]


def _passes(kind: str, product: Callable[..., jax.Array], given: tuple, w: jax.Array) -> Any:
    x, dy = given
    if kind == "fp8_forward":
        return product(x, w)
    y, pull_back = jax.vjp(product, x, w)
    return y, pull_back(dy)


def _as_a_user(kind: str, implementation: Any, x: jax.Array, w: jax.Array) -> Any:
    options: Any = {"state": RECIPES[kind].init_dot(), "implementation": implementation}
    update = kind == "fp8_forward"  # `jax.vjp` takes only a frozen state
    y, state = dot_general(x, w, (((1,), (0,)), ((), ())), update=update, **options)
    return (y, state.lhs.latest_amax, state.rhs.latest_amax) if update else y
