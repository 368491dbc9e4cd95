"""A model's calibration: what is found once, and what is then found for each plan."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.llm import Decoder
from numfmt.llm.files.naming import HEAD
from numfmt.llm.model import with_blocks
from numfmt.llm.text.windows import CALIBRATION_SEED, continued_windows, sampled_windows
from numfmt.pipeline.calibration import blocks, student
from numfmt.pipeline.calibration.folding import Hessians
from numfmt.pipeline.calibration.groups import Plan, in_the_better_basis
from numfmt.pipeline.calibration.layer_groups import Tensors, groups_of, tensors_of
from numfmt.pipeline.calibration.passes import (
    Distillation,
    Layers,
    OwnSamples,
    Passes,
    TokenWeights,
    TwoSided,
    one_of,
    scheme_under,
)
from numfmt.pipeline.calibration.resuming import Kept
from numfmt.pipeline.calibration.sensitivity import Sensitivities, sensitivities, table_hessians
from numfmt.pipeline.calibration.student import Lesson, Params, Student
from numfmt.pipeline.calibration.surveying import Seen
from numfmt.ptq import Statistics, distillation
from numfmt.quant import Scheme
from numfmt.reporting import Stage

_MORE_SEED, _DISTILLATION_SEED = 2, 3
_HELD_OUT_SHARE = 16  # one window in so many


def own_samples(model: Decoder, windows: int, length: int, stage: Stage) -> np.ndarray:
    advance = stage("Sampling", windows * (length - 1))
    return np.stack([*sampled_windows(model, windows, length, advance, CALIBRATION_SEED)])


def samples_itself(passes: Passes) -> bool:
    return any(isinstance(each, OwnSamples | Distillation) for each in passes)


class Calibration:
    """Of `model` on the `given` windows. Each result goes to `kept`, and is computed only once."""

    def __init__(
        self, model: Decoder, given: np.ndarray, passes: Passes, kept: Kept, stage: Stage
    ) -> None:
        self.model, self.given, self.passes, self.kept, self.stage = (
            model,
            given,
            passes,
            kept,
            stage,
        )
        self._more = one_of(passes, OwnSamples)
        self._weighing = one_of(passes, TokenWeights) or TokenWeights()
        self._two_sided = one_of(passes, TwoSided) is not None
        self._gradients = kept.under(self._more, self._weighing.robust, self._two_sided)

    @functools.cached_property
    def windows(self) -> np.ndarray:
        if self._more is None:
            return self.given
        count = self._more.factor * len(self.given)
        return np.concatenate([self.given, self._continued(count, _MORE_SEED)])

    @functools.cached_property
    def sensitivities(self) -> Sensitivities:
        kept = self._gradients

        def keep(index: int, hessians: dict[int, jax.Array]) -> None:
            kept.put(f"outputs{index}", {str(number): each for number, each in hessians.items()})

        if not kept.has("sensitivities"):
            windows, whole = self.windows, self._weighing.robust
            advance = self.stage("Weighing tokens", len(self.model.layers))
            found = sensitivities(
                self.model, windows, advance, whole, keep if self._two_sided else None
            )
            kept.put("sensitivities", found._asdict())
        return Sensitivities(**jax.tree.map(np.asarray, kept.get("sensitivities")))

    def prepare(self) -> np.ndarray | None:
        """Runs the stages that come before the blocks, and gives any tokens' sensitivities."""
        weighs = len(self.windows) and (self._two_sided or one_of(self.passes, TokenWeights))
        return self.sensitivities.tokens if weighs else None

    def output_hessians(self, index: int) -> Hessians:
        """Once `sensitivities` has been read."""
        found, groups = (
            self._gradients.get(f"outputs{index}") or {},
            groups_of(self.model.config, index),
        )
        return {groups[int(number)].layers: each for number, each in found.items()}

    def blocks(
        self, plan: Plan, tables: Mapping[str, Scheme], kept: Kept
    ) -> Iterator[tuple[Any, Tensors]]:
        """Each block, and its results. `kept` gets those too, and at last the tables as `ends`."""
        weights, count = self.prepare(), len(self.model.layers)
        if all(map(kept.has, ["ends", *(f"block{index}" for index in range(count))])):
            yield from ((b, kept.get(f"block{i}") or {}) for i, b in enumerate(self.model.layers))
            return
        streams = blocks.streams_of(self.model, self.windows)
        finished = blocks.calibrated_blocks(
            self.model,
            streams,
            plan,
            weights,
            self.output_hessians,
            lambda i: kept.get(f"block{i}"),
        )
        for index, (block, results) in enumerate(finished):
            if not kept.has(f"block{index}"):
                kept.put(f"block{index}", results)
            if index == count - 1:
                kept.put("ends", self._tables(streams, tables))
            yield block, results

    def student(self, plan: Plan, kept: Kept) -> Student:
        results = [kept.get(f"block{index}") or {} for index in range(len(self.model.layers))]
        return Student(self.model, results, kept.get("ends") or {}, plan)

    def lessons(self, windows: np.ndarray) -> list[Lesson]:
        def hidden() -> np.ndarray:
            advance = self.stage("Running the original", len(self.model.layers))
            return student.last_hidden_states(self.model, windows, advance)

        return [*map(Lesson, windows, self.kept.under(windows.tobytes()).array("hidden", hidden))]

    def distilled(self, plan: Plan, kept: Kept) -> tuple[Params, np.ndarray] | None:
        """The tuned tensors, and the held-out KL at each check. `blocks` must have finished."""
        if (settings := one_of(self.passes, Distillation)) is None:
            return None
        count = max(settings.factor * len(self.given), 2)
        steps = count - math.ceil(count / _HELD_OUT_SHARE)
        lessons = self.lessons(self._continued(count, _DISTILLATION_SEED))
        learner = self.student(plan, kept)
        zeros, state = distillation.no_moves(learner.params), None
        if earlier := kept.get("descent"):
            structure: Any = jax.tree.structure(
                distillation.State(zeros, zeros, zeros, zeros, np.zeros(1))
            )
            state = structure.unflatten(earlier[str(index)] for index in range(len(earlier)))
        for state in distillation.descent(  # noqa: B020
            learner.params,
            learner.gradient,
            functools.partial(learner.loss, lessons=lessons[steps:]),
            lessons[:steps],
            settings.learning_rate,
            self.stage("Distilling", steps),
            state,
        ):
            kept.put("descent", {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(state))})
        assert state is not None
        return distillation.moved(learner.params, state.best), np.asarray(state.losses)

    def _tables(self, streams: list, schemes: Mapping[str, Scheme]) -> Tensors:
        """Those that are calibrated: the head, and under a two-sided method the embedding too."""
        tensors, found = tensors_of(with_blocks(self.model, [])), Tensors()
        statistics = Statistics.init(self.model.config.hidden_size)
        for stream in streams if schemes else ():
            statistics = statistics.update(self.model.norm(stream))
        hessians = {HEAD: statistics.hessian}
        if self._two_sided and schemes:
            hessians = table_hessians(self.model, statistics.hessian, self.sensitivities)
        for name in schemes.keys() & hessians.keys() & tensors.keys():
            w, layer = tensors[name].astype(jnp.float32), name.removesuffix(".weight")
            seen = jax.tree.map(lambda a: a[None], statistics._replace(hessian=hessians[name]))
            scheme = scheme_under(self.passes, schemes[name]) if self._two_sided else schemes[name]
            whole = Layers(w, seen, scheme, None, self.windows.size)
            found[name] = in_the_better_basis(
                whole, {layer: len(w)}, Plan(self.passes, {}), Seen(), 0
            )[name]
        return found

    def _continued(self, count: int, seed: int) -> np.ndarray:
        def sampled() -> np.ndarray:
            advance = self.stage("Sampling", count * self.given.shape[1])
            return continued_windows(self.model, self.given, count, advance, seed)

        return self.kept.under(count, seed).array("samples", sampled)
