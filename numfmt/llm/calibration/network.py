"""A decoder and its windows of tokens, as a network for the calibration engine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.calibration.network import Block, Network, Tensors
from numfmt.calibration.protocol import Needs
from numfmt.calibration.results import BlockResult, Store
from numfmt.llm.calibration.blocks import as_block
from numfmt.llm.calibration.student import DecoderStudent, Example, in_parts
from numfmt.llm.config import Config
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.llm.memory import host_memory
from numfmt.llm.model import Decoder, Streamed, capped, check_vocabulary, embedded, with_blocks
from numfmt.llm.text.windows import CALIBRATION_SEED, continued_windows, sampled_windows
from numfmt.ptq import products
from numfmt.quant import Scheme
from numfmt.reporting import Stage

_MORE_SEED, _DISTILLATION_SEED = 2, 3


def check_fits(config: Config, windows: int, length: int, needs: Needs = Needs()) -> None:  # noqa: B008
    """Refuses a calibration whose activations would not fit in memory.

    It holds three copies of the residual stream, and the tokens' weights. A correction holds two
    of the original's too.
    """
    floats = 3 * config.hidden_size + 4 * config.num_hidden_layers
    floats += 2 * config.hidden_size * needs.errors
    needed = 4 * floats * windows * (1 + needs.more_batches) * length
    if needed > host_memory():
        raise ValueError(
            f"calibrating on {windows} windows of {length} needs {needed / 1e9:.0f} GB, and the "
            f"limit is this machine's {host_memory() / 1e9:.0f}; lower --windows or --length"
        )


def own_samples(model: Decoder, windows: int, length: int, stage: Stage) -> np.ndarray:
    """Gives windows to calibrate on, which the model writes itself."""
    advance = stage("Sampling", windows * (length - 1))
    return np.stack([*sampled_windows(model, windows, length, advance, CALIBRATION_SEED)])


class LanguageModel(Network):
    """A dense decoder, with `[count, length]` windows of tokens.

    What the model writes itself goes to `store`. `rotates_experts` says whether the files that will
    hold the result have a place for the rotations of experts.
    """

    def __init__(
        self,
        model: Decoder,
        windows: np.ndarray,
        store: Store,
        stage: Stage,
        rotates_experts: bool = True,
    ) -> None:
        self.model, self.windows, self._store, self._stage = model, windows, store, stage
        self._ends = with_blocks(model, [])

        def block(index: int) -> Block:
            return as_block(model.layers[index], model.config, index, rotates_experts)

        self.blocks = Streamed(len(model.layers), block)

    def inputs(self, more: int) -> list[jax.Array]:
        windows = self.windows
        if more:
            windows = np.concatenate([windows, self._continued(more * len(windows), _MORE_SEED)])
        return self._embedded(windows)

    def output_gradient(self, output: jax.Array, batch: int, robust: bool) -> jax.Array:
        """It is that of the log-probability of tokens that are drawn from the model itself."""
        hidden = output[0]
        draws = jax.random.uniform(jax.random.key(batch), (len(hidden), 1), jnp.float32)
        parts = in_parts(len(hidden), self.model.config.vocab_size)
        gradients = [_drawn_gradient(self._ends, hidden[p], draws[p], robust) for p in parts]
        return jnp.concatenate(gradients)[None]

    def student(
        self, results: Sequence[BlockResult], ends: Tensors, activations: Scheme | None
    ) -> DecoderStudent:
        def fresh_examples(factor: int) -> list[Example]:
            count = max(factor * len(self.windows), 2)
            return self.examples(self._continued(count, _DISTILLATION_SEED))

        return DecoderStudent(self._ends, self.blocks, results, ends, activations, fresh_examples)

    def each_batch(
        self, function: Callable[..., Any], shared: Any, *batches: Sequence[Any]
    ) -> Iterator[Any]:
        return each_window(function, shared, *batches)

    def examples(self, windows: np.ndarray) -> list[Example]:
        """Gives each window with the output of the original's last block."""

        def last_hidden_states() -> np.ndarray:
            advance = self._stage("Running the original", len(self.model.layers))
            streams = self._embedded(windows)
            for block in self.model.layers:
                streams = jax.block_until_ready([*each_window(through, block, streams)])
                advance()
            return np.concatenate(streams).astype(np.float32)

        hidden = self._store.under(windows.tobytes()).array("hidden", last_hidden_states)
        return [*map(Example, windows, hidden)]

    def _embedded(self, windows: np.ndarray) -> list[jax.Array]:
        check_vocabulary(self.model, windows)
        return [embedded(self.model, window[None]) for window in windows]

    def _continued(self, count: int, seed: int) -> np.ndarray:
        def sampled() -> np.ndarray:
            advance = self._stage("Sampling", count * self.windows.shape[1])
            return continued_windows(self.model, self.windows, count, advance, seed)

        return self._store.under(count, seed).array("samples", sampled)


def _quick_logits(ends: Decoder, hidden: jax.Array) -> jax.Array:
    """Gives the logits, with a product of `ptq.products`."""
    is_tied = ends.lm_head is None
    table = ends.embed_tokens.embedding[...] if is_tied else ends.lm_head.kernel[...].T
    return capped(ends, products.linear(ends.norm(hidden).astype(jnp.float32), table))


@functools.partial(jax.jit, static_argnums=3)
def _drawn_gradient(head: Decoder, hidden: jax.Array, draws: jax.Array, robust: bool) -> jax.Array:
    scores, pull_back = jax.vjp(functools.partial(_quick_logits, head), hidden)
    probabilities, words = jax.nn.softmax(scores), scores.shape[1]
    if robust:  # it has the same covariance, and no rare word's large gradient
        # Each token shifts one row of signs, as drawing them all would cost more than the head.
        signs = jax.random.rademacher(jax.random.key(0), (2 * words,), jnp.float32)
        starts = (draws[:, 0] * words).astype(jnp.int32)
        drawn = jax.vmap(lambda start: lax.dynamic_slice_in_dim(signs, start, words))(starts)
        drawn *= jnp.sqrt(probabilities)
        return pull_back(drawn - probabilities * drawn.sum(1, keepdims=True))[0]
    running = jnp.cumsum(probabilities, 1)
    drawn = (running < draws * running[:, -1:]).sum(1)
    return pull_back(jax.nn.one_hot(drawn, words, dtype=jnp.float32) - probabilities)[0]
