"""Train a small Llama under each recipe, with the same seeds and orders of data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from numfmt import nn, training
from numfmt.bench.timing import interleaved, matmul_share
from numfmt.bench.training_peers import FlaxDot, qwix_dot
from numfmt.llm import Config, Decoder
from numfmt.llm.text.corpus import Corpus, at_least
from numfmt.nn.swap import replace_layers
from numfmt.pipeline.in_memory import in_a_block
from numfmt.training.gradients import dot_states

FLOAT32, BASELINE, FLAX, QWIX = "float32", "bf16", "flax-fp8", "qwix-int8"
_VOCABULARY = 256  # bytes, so that no tokenizer is needed
_MOST_BYTES = 2**26
_HELD_OUT_BATCHES = 32


@dataclasses.dataclass(frozen=True)
class Setup:
    """The model's size and the length of a run."""

    steps: int
    width: int
    layers: int
    batch: int
    length: int

    def check_fits(self, memory: int) -> None:
        """By a low estimate: weights, gradients and moments, and each block's activations."""
        tokens, scores = self.batch * self.length, self.length * self.width // 32
        needed = self.layers * (16 * 13 * self.width**2 + tokens * (20 * self.width + 2 * scores))
        if needed > memory:
            raise ValueError(
                f"--width {self.width}, --layers {self.layers}, --batch {self.batch} and --length "
                f"{self.length} need over {needed / 1e9:.0f} GB, and the limit is this device's "
                f"{memory / 1e9:.0f}"
            )


@dataclasses.dataclass(frozen=True)
class Run:
    """`amax` and `range` follow the last MLP's output gradient, if it has a delayed scale."""

    name: str
    seed: int
    losses: list[float]
    held_out_loss: float
    amax: list[float]
    range: list[float]


def corpus(text: Corpus | None) -> np.ndarray:
    """The bytes of a text, or of seeded sentences from a Markov chain over made-up words."""
    if text is not None:
        return np.frombuffer(at_least(text.pieces(), _MOST_BYTES).encode(), np.uint8)
    rng = np.random.default_rng(0)
    words = [bytes(rng.integers(97, 123, rng.integers(2, 9)).tolist()) for _ in range(500)]
    successors, chain = rng.zipf(1.3, (len(words), 8)) % len(words), [0]
    for choice in rng.integers(0, 8, 60_000):
        chain.append(successors[chain[-1], choice])
    return np.frombuffer(b" ".join(words[index] for index in chain), np.uint8)


class Trainer:
    """One variant's compiled step. The blocks' linear layers follow it; the rest is bf16.

    A variant with no recipe is one of the baselines or the peers, by its name.
    """

    def __init__(
        self, name: str, setup: Setup, data: np.ndarray, recipe: training.Recipe | None = None
    ) -> None:
        if len(data) < 20 * (setup.length + 1):
            raise ValueError(
                f"the text is too short: it has {len(data)} bytes, and windows of {setup.length} "
                f"need {20 * (setup.length + 1)}"
            )
        self.name = name
        self.setup = setup
        self.recipe = recipe
        self.train_data, self.held_out = np.split(data, [len(data) * 9 // 10])
        warm_up = setup.steps // 10
        rate = optax.warmup_cosine_decay_schedule(0, 0.4 / setup.width, warm_up, setup.steps + 1)
        self.optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))
        self.graph = nnx.graphdef(self._model(0))
        self.step = jax.jit(self._step)
        self.loss = jax.jit(self._loss)

    def start(self, seed: int) -> tuple[Any, Any, Any]:
        params, rest = nnx.state(self._model(seed), nnx.Param, ...)
        return params, rest, self.optimizer.init(params)

    def batches(self, data: np.ndarray, count: int, seed: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        for _ in range(count):
            starts = rng.integers(0, len(data) - self.setup.length, (self.setup.batch, 1))
            yield data[starts + np.arange(self.setup.length + 1)].astype(np.int32)

    def run(self, seed: int, on_step: Callable[[], None]) -> Run:
        carry, losses, amaxes, ranges = self.start(seed), [], [], []
        for tokens in self.batches(self.train_data, self.setup.steps, seed):
            before, (loss, carry) = carry, self.step(carry, tokens)
            losses.append(float(loss))
            if self.recipe and self.recipe._delayed_casts("gradients"):
                ranges.append(float(self._watched(before).amax))
                amaxes.append(float(self._watched(carry).latest_amax))
            on_step()
        batches = self.batches(self.held_out, _HELD_OUT_BATCHES, 0)
        held_out = np.mean([float(self.loss(*carry[:2], tokens)[0]) for tokens in batches])
        return Run(self.name, seed, losses, float(held_out), amaxes, ranges)

    def _watched(self, carry: tuple) -> training.ScalingState:
        return dot_states(carry[1]["layers"][self.setup.layers - 1]["mlp"]["down_proj"])[0].grad

    def _model(self, seed: int) -> Decoder:
        width = self.setup.width
        sizes = {"vocab_size": _VOCABULARY, "hidden_size": width, "intermediate_size": 3 * width}
        counts = {"num_hidden_layers": self.setup.layers, "num_attention_heads": width // 32}
        config = Config.from_dict({"model_type": "llama", **sizes, **counts})
        dtype = jnp.float32 if self.name == FLOAT32 else jnp.bfloat16
        model = Decoder(config, dtype=dtype, rngs=nnx.Rngs(seed))
        if self.recipe:
            return nn.convert_for_training(model, self.recipe, where=in_a_block)
        if self.name in _OWN_PRODUCTS:
            return replace_layers(model, (nnx.Linear,), _OWN_PRODUCTS[self.name], in_a_block)
        return model

    def _loss(self, params: Any, rest: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(self.graph, params, rest, copy=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            model(tokens[:, :-1]), tokens[:, 1:]
        )
        return losses.mean(), nnx.state(model, nnx.Not(nnx.Param))

    def _step(self, carry: tuple, tokens: jax.Array) -> tuple[jax.Array, tuple]:
        params, rest, moments = carry
        if self.recipe:
            loss, grads, rest = training.value_and_grad(self._loss)(params, rest, tokens)
        else:  # Flax returns its new state as the state's gradient
            differentiated = jax.value_and_grad(self._loss, (0, 1), has_aux=True)
            (loss, _), (grads, rest) = differentiated(params, rest, tokens)
        updates, moments = self.optimizer.update(grads, moments, params)
        return loss, (optax.apply_updates(params, updates), rest, moments)


def _with_flax_fp8(_: str, layer: Any) -> Any:
    layer.dot_general = nnx.data(FlaxDot())
    return layer


def _with_qwix(_: str, layer: Any) -> Any:
    layer.dot_general = qwix_dot
    return layer


def _with_float32_sums(_: str, layer: Any) -> Any:
    layer.dot_general = _float32_sums
    return layer


def _float32_sums(x: jax.Array, w: jax.Array, dimensions: Any, **_: Any) -> jax.Array:
    """On a CPU, XLA gives some products with bf16 results to a kernel ten times as slow."""
    return jax.lax.dot_general(x, w, dimensions, preferred_element_type=jnp.float32).astype(x.dtype)


_OWN_PRODUCTS = {BASELINE: _with_float32_sums, FLAX: _with_flax_fp8, QWIX: _with_qwix}


def step_times(trainers: list[Trainer], rounds: int) -> dict[str, dict[str, float]]:
    """The median milliseconds of a step, and the matmuls' share of its operations' time."""
    steps, shares = {}, {}
    for each in trainers:
        arguments = each.start(0), next(each.batches(each.train_data, 1, 0))
        steps[each.name] = functools.partial(each.step, *arguments)
        shares[each.name] = matmul_share(each.step.lower(*arguments).compile(), *arguments)
    return {
        name: {"step_ms": 1e3 * timing.median, "matmul_share": shares[name]}
        for name, timing in interleaved(steps, rounds).items()
    }


def lifts_at(losses: list[float], baseline: list[float]) -> int | None:
    """The step from which a smoothed curve stays over 1% above the baseline's, if there is one."""
    if broken := [step for step, loss in enumerate(losses) if not math.isfinite(loss)]:
        return broken[0]
    window = max(1, len(losses) // 10)
    ours, theirs = (np.convolve(each, np.ones(window), "valid") for each in (losses, baseline))
    level = np.flatnonzero(ours <= 1.01 * theirs)
    first_above = level[-1] + 1 if len(level) else 0
    return None if first_above == len(ours) else int(first_above + window - 1)
