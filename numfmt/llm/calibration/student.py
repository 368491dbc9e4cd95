"""A quantized decoder's KL divergence from the original, and its gradient, a block at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.calibration import recording
from numfmt.calibration.network import Block, Tensors
from numfmt.calibration.recording import Runnable, roundings_of
from numfmt.calibration.results import BlockResult
from numfmt.calibration.tuning import HELD_OUT_SHARE
from numfmt.llm.calibration.tensors import tensors_of, with_tensors
from numfmt.llm.model import Decoder, embedded, logits
from numfmt.ptq.distillation import dense, divergence, no_moves
from numfmt.quant import Scheme, dequantize

_LOGITS_AT_ONCE = 2**23


class Params(NamedTuple):
    """What distillation may tune: the blocks' tensors, and those of the last norm."""

    blocks: list[Tensors]
    norm: Tensors


class Example(NamedTuple):
    """A window, and the output of the original's last block."""

    tokens: np.ndarray
    hidden: np.ndarray


def in_parts(length: int, vocabulary: int) -> list[slice]:
    """Cuts a window into parts, so that few logits are held at once."""
    rows = 2 ** int(np.log2(max(_LOGITS_AT_ONCE // vocabulary, 1)))
    return [slice(start, start + rows) for start in range(0, length, rows)]


class DecoderStudent:
    """A quantized decoder.

    Args:
      ends: the original, without its blocks.
      blocks: the original's.
      results: each block's calibrated tensors.
      tables: any quantized embedding and head.
      activations: the scheme of the layers' inputs, or None.
      fresh_examples: gives so many new examples for each window that calibration saw.
    """

    def __init__(
        self,
        ends: Decoder,
        blocks: Sequence[Block],
        results: Sequence[BlockResult],
        tables: Tensors,
        activations: Scheme | None,
        fresh_examples: Callable[[int], list[Example]],
    ) -> None:
        self._fresh_examples = fresh_examples
        self._teacher = self._ends = with_tensors(ends, tensors_of(ends))
        if tables:
            decoded = {name: dequantize(table) for name, table in tables.items()}
            self._ends = with_tensors(ends, tensors_of(self._teacher) | decoded)
        self._blocks = [
            Runnable(block.apply, {}, roundings_of(block, result, activations))
            for block, result in zip(blocks, results, strict=True)
        ]
        tensors = [jax.device_put(result.tensors) for result in results]
        self.params = Params(tensors, tensors_of(ends.norm))

    def examples(self, factor: int) -> tuple[list[Example], list[Example]]:
        examples = self._fresh_examples(factor)
        held_out = math.ceil(len(examples) / HELD_OUT_SHARE)
        return examples[:-held_out], examples[-held_out:]

    def loss(self, params: Params, examples: Sequence[Example]) -> float:
        moves = no_moves(params)
        streams = [embedded(self._ends, example.tokens[None]) for example in examples]
        for index in range(len(params.blocks)):
            block = self._moved_block(params, moves, index)
            streams = [recording.run(block, stream) for stream in streams]
        total = 0.0
        for example, stream in zip(examples, streams, strict=True):
            parts = self._predictions(example, stream)
            total += sum(float(_kl(moves.norm, params.norm, *part)) for part in parts)
        return total / len(examples)

    def gradient(self, moves: Params, example: Example) -> Params:
        """Only each block's input is kept, and its forward pass runs again."""
        params, streams = self.params, [embedded(self._ends, example.tokens[None])]
        for index in range(len(params.blocks)):
            block = self._moved_block(params, moves, index)
            streams.append(recording.run(block, streams[-1]).block_until_ready())
        predictions = self._predictions(example, streams.pop())
        parts = [_kl_gradient(moves.norm, params.norm, *part) for part in predictions]
        of_norm = jax.tree.map(lambda *each: sum(each), *(part[0] for part in parts))
        gradient = jnp.concatenate([part[1] for part in parts])[None]
        of_blocks = []
        for index in reversed(range(len(params.blocks))):
            own, tensors = moves.blocks[index], params.blocks[index]
            tuned = tuple(name for name in own if own[name].size)
            block = self._moved_block(params, moves, index)
            found, gradient = _backward(block, streams.pop(), gradient, tuned)
            pulled = {name: _pulled_back(tensors[name], own[name], found[name]) for name in tuned}
            of_blocks.append(own | jax.block_until_ready(pulled))
        return Params(of_blocks[::-1], of_norm)

    def _moved_block(self, params: Params, moves: Params, index: int) -> Runnable:
        """It decodes a tensor at a time, as each block may have other schemes."""
        own = moves.blocks[index]
        tensors = {name: _dense(w, own[name]) for name, w in params.blocks[index].items()}
        return self._blocks[index]._replace(tensors=tensors)

    def _predictions(self, example: Example, stream: jax.Array) -> list[tuple]:
        """Gives the arguments of `_kl` for each part. The last token predicts nothing."""
        length, hidden = len(example.tokens), stream[0]
        weights = (np.arange(length) < length - 1).astype(np.float32) / (length - 1)
        return [
            (hidden[part], self._ends, example.hidden[part], self._teacher, weights[part])
            for part in in_parts(length, self._ends.config.vocab_size)
        ]


@jax.jit
def _dense(tensor: Any, move: jax.Array) -> jax.Array:
    return dense(tensor, move).astype(jnp.float32)


@jax.jit
def _pulled_back(tensor: Any, move: jax.Array, gradient: jax.Array) -> jax.Array:
    return jax.vjp(lambda move: _dense(tensor, move), move)[1](gradient)[0]


@functools.partial(jax.jit, static_argnums=3)
def _backward(
    block: Runnable, x: jax.Array, gradient: jax.Array, tuned: tuple[str, ...]
) -> tuple[Tensors, jax.Array]:
    def run(some: Tensors, x: jax.Array) -> jax.Array:
        return recording.run(block._replace(tensors=block.tensors | some), x)

    return jax.vjp(run, {name: block.tensors[name] for name in tuned}, x)[1](gradient)


@jax.jit
def _kl(
    moves: Tensors,
    norm: Tensors,
    hidden: jax.Array,
    ends: Decoder,
    expected: jax.Array,
    teacher: Decoder,
    weights: jax.Array,
) -> jax.Array:
    ends = nnx.clone(ends)
    ends.norm = with_tensors(ends.norm, dense(norm, moves))
    return (divergence(logits(teacher, expected), logits(ends, hidden)) * weights).sum()


_kl_gradient = jax.jit(jax.grad(_kl, (0, 2)))
