"""A quantized decoder's KL divergence from the original, and its gradient, a block at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.llm import Decoder
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.llm.model import embedded, logits, with_blocks
from numfmt.pipeline.calibration import tapping
from numfmt.pipeline.calibration.blocks import streams_of
from numfmt.pipeline.calibration.groups import Plan, input_roundings
from numfmt.pipeline.calibration.layer_groups import Tensors, as_dense, tensors_of, with_tensors
from numfmt.pipeline.calibration.sensitivity import in_parts
from numfmt.ptq.distillation import dense, divergence, no_moves
from numfmt.quant import Scheme


class Params(NamedTuple):
    """What distillation may tune: the blocks' tensors, and those of the last norm."""

    blocks: list[Tensors]
    norm: Tensors


class Lesson(NamedTuple):
    """A window, and the output of the original's last block."""

    tokens: np.ndarray
    hidden: np.ndarray


def last_hidden_states(model: Decoder, windows: np.ndarray, on_block: Any) -> np.ndarray:
    streams = streams_of(model, windows)
    for block in model.layers:
        streams = jax.block_until_ready([*each_window(through, block, streams)])
        on_block()
    return np.concatenate(streams).astype(np.float32)


class Student:
    """Of `model`, with each block's calibrated `results`, and any quantized `tables`."""

    def __init__(self, model: Decoder, results: list[Tensors], tables: Tensors, plan: Plan) -> None:
        ends = with_blocks(model, [])
        self._activations, self._teacher = plan.activations, with_tensors(ends, tensors_of(ends))
        self._ends = self._teacher
        if tables:
            self._ends = with_tensors(ends, tensors_of(self._teacher) | as_dense(tables))
        self._roundings = [input_roundings(each, plan) for each in results]
        self._skeletons, blocks = [], []
        for block, each in zip(model.layers, results, strict=True):
            blocks.append(jax.device_put({name: each[name] for name in tensors_of(block)}))
            self._skeletons.append(jax.tree.map(lambda _: np.float32(0), block))
        self.params = Params(blocks, tensors_of(model.norm))

    def loss(self, params: Params, lessons: list[Lesson]) -> float:
        moves = no_moves(params)
        streams = [embedded(self._ends, lesson.tokens[None]) for lesson in lessons]
        for index, tensors in enumerate(params.blocks):
            given = (
                self._skeletons[index],
                _decoded(tensors, moves.blocks[index]),
                self._roundings[index],
            )
            streams = [_forward(*given, x, self._activations) for x in streams]
        parts = (
            part
            for lesson, x in zip(lessons, streams, strict=True)
            for part in self._predictions(lesson, x)
        )
        total = sum(float(_kl(moves.norm, params.norm, *part)) for part in parts)
        return total / len(lessons)

    def gradient(self, moves: Params, lesson: Lesson) -> Params:
        """Only each block's input is kept, and its forward pass runs again."""
        params, streams = self.params, [embedded(self._ends, lesson.tokens[None])]

        def given(index: int) -> tuple:
            tensors = _decoded(params.blocks[index], moves.blocks[index])
            return self._skeletons[index], tensors, self._roundings[index]

        for index in range(len(params.blocks)):
            streams.append(
                _forward(*given(index), streams[-1], self._activations).block_until_ready()
            )
        parts = [
            _kl_gradient(moves.norm, params.norm, *part)
            for part in self._predictions(lesson, streams.pop())
        ]
        norm = jax.tree.map(lambda *each: sum(each), *(part[0] for part in parts))
        gradient, blocks = jnp.concatenate([part[1] for part in parts])[None], []
        for index in reversed(range(len(params.blocks))):
            own, tensors = moves.blocks[index], params.blocks[index]
            tuned = tuple(name for name in own if own[name].size)
            found, gradient = _backward(
                *given(index), streams.pop(), gradient, self._activations, tuned
            )
            pulled = {name: _pulled_back(tensors[name], own[name], found[name]) for name in tuned}
            blocks.append(own | jax.block_until_ready(pulled))
        return Params(blocks[::-1], norm)

    def _predictions(self, lesson: Lesson, stream: jax.Array) -> list[tuple]:
        """In parts. The last token predicts nothing that is scored."""
        length, hidden = len(lesson.tokens), stream[0]
        weights = (np.arange(length) < length - 1).astype(np.float32) / (length - 1)
        return [
            (hidden[part], self._ends, lesson.hidden[part], self._teacher, weights[part])
            for part in in_parts(length, self._ends.config.vocab_size)
        ]


_dense = jax.jit(dense)  # a tensor at a time, as each block may have other schemes


def _decoded(tensors: Tensors, moves: Tensors) -> Tensors:
    return {name: _dense(tensor, moves[name]) for name, tensor in tensors.items()}


@jax.jit
def _pulled_back(tensor: Any, move: jax.Array, gradient: jax.Array) -> jax.Array:
    return jax.vjp(lambda move: dense(tensor, move), move)[1](gradient)[0]


@functools.partial(jax.jit, static_argnums=4)
def _forward(
    skeleton: Any, tensors: Tensors, roundings: dict, x: jax.Array, activations: Scheme | None
) -> jax.Array:
    return tapping.output_of((with_tensors(skeleton, tensors), roundings), x, activations)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _backward(
    skeleton: Any,
    tensors: Tensors,
    roundings: dict,
    x: jax.Array,
    gradient: jax.Array,
    activations: Scheme | None,
    tuned: tuple[str, ...],
) -> tuple[Tensors, jax.Array]:
    def run(some: Tensors, x: jax.Array) -> jax.Array:
        return _forward(skeleton, tensors | some, roundings, x, activations)

    return jax.vjp(run, {name: tensors[name] for name in tuned}, x)[1](gradient)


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
