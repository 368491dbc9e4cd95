"""Tuning a whole quantized network against the original, in steps that can resume."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from numfmt.calibration.results import Store
from numfmt.ptq import distillation
from numfmt.reporting import Stage

HELD_OUT_SHARE = 16  # one example in so many
_DESCENT = "descent"


class Student(Protocol):
    """A quantized network that can measure how far its results are from the original's."""

    params: Any

    def examples(self, factor: int) -> tuple[Sequence[Any], Sequence[Any]]:
        """Gives about `factor` examples for each batch to train on, and some that are held out."""

    def loss(self, params: Any, examples: Sequence[Any]) -> float:
        """Gives the mean divergence from the original, under these parameters."""

    def gradient(self, moves: Any, example: Any) -> Any:
        """Gives the loss's gradient with respect to the moves of `ptq.distillation`."""


class Tuning(NamedTuple):
    """What `Pass.tune` gets: the network, a place for finished work, and a report of progress."""

    student: Student
    store: Store
    stage: Stage


class Tuned(NamedTuple):
    """What `Pass.tune` gives: the student's parameters, and the held-out loss at each check."""

    params: Any
    losses: Sequence[float]


def distilled(tuning: Tuning, factor: int, learning_rate: float | None) -> Tuned:
    """Takes one step for each example, and keeps the state after each check."""
    student, store, stage = tuning
    examples, held_out = student.examples(factor)
    state = None
    if store.has(_DESCENT):
        leaves = store.get(_DESCENT)
        structure = jax.tree.structure(distillation.first_state(student.params, 0.0))
        state = jax.tree.unflatten(structure, [leaves[str(i)] for i in range(len(leaves))])
    for state in distillation.descent(  # noqa: B020
        student.params,
        student.gradient,
        functools.partial(student.loss, examples=held_out),
        examples,
        learning_rate,
        stage("Distilling", len(examples)),
        state,
    ):
        store.put(_DESCENT, {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(state))})
    assert state is not None
    return Tuned(distillation.moved(student.params, state.best), np.asarray(state.losses).tolist())
