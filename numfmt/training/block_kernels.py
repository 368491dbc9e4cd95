"""Casts through the MX and NVFP4 kernel, which pads its copies to whole tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats.bits import to_bits
from numfmt.formats.packing import packed_length
from numfmt.formats.registry import E2M1, E4M3, E5M2, E8M0, native_dtype
from numfmt.native.launch import per_device
from numfmt.native.partitioning import Shard, per_shard, whole_units
from numfmt.ops import Choice
from numfmt.ops.choice import Shape
from numfmt.ops.gpu.kernel import Kernel, random_matrix
from numfmt.quant import QArray
from numfmt.quant.blocks import scale_shape
from numfmt.quant.division import divide
from numfmt.quant.scales import storable_codes, tensor_scale
from numfmt.quant.sharding import stored_dimensions
from numfmt.training import amaxes, casting, counters, fp8_kernels, passes, scales, shards
from numfmt.training.amaxes import Context
from numfmt.training.backends import XLA
from numfmt.training.casting import Result, Use
from numfmt.training.casts import Cast, Hadamard, follows_from_maxima
from pallas_kernels import architectures
from pallas_kernels.block_scaled import config
from pallas_kernels.block_scaled.config import Rule, Rules
from pallas_kernels.block_scaled.random import seed_of

_FORMATS = E4M3, E5M2, E2M1
_SIGNS = 0x9E37_5A3C


def rule_of(cast: Cast) -> Rule | None:
    """Describe a cast to the kernel, or return None if the kernel cannot make it."""
    scheme = cast.scheme
    if scheme is None or not follows_from_maxima(scheme) or scheme.element not in _FORMATS:
        return None
    if cast.delayed or cast.row_scaled or cast.four_over_six:
        return None
    is_square = isinstance(scheme.block, tuple) and scheme.transposable
    block: Any = scheme.block[0] if is_square else scheme.block  # type: ignore[index]
    copy = casting.copy_for(Use(cast, 1))
    if block not in config.BLOCKS or copy.points > (1 if is_square else config.BAND):
        return None
    levels = {
        (E8M0, False): "e8m0",
        (E4M3, True): "reciprocal" if cast.transformer_engine else "e4m3",
    }
    kind: Any = levels.get((scheme.scale_format, scheme.two_level))  # type: ignore[arg-type]
    if kind is None or cast.rounding not in ("nearest_even", "stochastic"):
        return None
    return Rule(
        native_dtype(scheme.element),
        block,
        kind,
        ceil=scheme.scale == "ceil",
        square=is_square,
        stochastic=cast.rounding == "stochastic",
        points=copy.points,
        signs=copy.signs,
        rounds_rotation=copy.rounds_rotation,
    )


def rules_of(uses: Sequence[Use]) -> Rules:
    """Describe each use to the kernel, whose first copy has its blocks along the last axis."""
    by_axis = {use.axis: rule_of(use.cast) for use in uses}
    return by_axis.get(1), by_axis.get(0)


@dataclasses.dataclass(frozen=True)
class BlockCast(Kernel):
    """Casts a matrix for one or two uses. Each set of rules is a program, with its own check."""

    uses: tuple[Use, ...]

    tolerance = 0.0
    workloads = fp8_kernels.WORKLOADS

    @classmethod
    def of(cls, uses: Sequence[Use]) -> "BlockCast | None":
        """Return the kernel for these uses, if it can make them all. Signs do not matter to it."""

        def with_any_signs(use: Use) -> Use:
            if use.cast.hadamard is None:
                return use
            points = use.cast.hadamard.points
            transform = Hadamard(points, _SIGNS % 2**points)
            return use._replace(cast=dataclasses.replace(use.cast, hadamard=transform))

        serves = uses and all(rule_of(use.cast) for use in uses)
        return cls(tuple(map(with_any_signs, uses))) if serves else None

    @property
    def name(self) -> str:
        copies = (f"{shards.AXES[1 - use.axis]} {rule_of(use.cast)}" for use in self.uses)
        return f"cast of {' and '.join(copies)}"

    def why_not_on(self, architecture: int) -> str | None:
        has_tma = architectures.has_tma(architecture)
        return None if has_tma else "the block-scaled cast needs a Hopper or Blackwell GPU"

    def default(self, shape: Shape, architecture: int) -> config.Config:
        return config.Config()

    def checked_shapes(self) -> Sequence[Shape]:
        return ((200, 264, 1),)

    def operands(self, shape: Shape, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The second operand seeds the rounding."""
        return random_matrix(key, *shape[:2]) ** 3, jax.random.bits(key, (2,), jnp.uint32)

    def run(self, x: jax.Array, w: jax.Array, config: Any, interpret: bool) -> Any:
        split = jax.random.split(jax.random.wrap_key_data(w, impl="threefry2x32"))
        keys = [split[u.axis] if u.cast.rounding == "stochastic" else None for u in self.uses]
        arguments = x, self.uses, Context(jnp.float32(1)), keys
        if config is None:
            results = casting.cast_matrix(*arguments, XLA)
        else:
            results = cast(*arguments, Choice("interpret" if interpret else "pallas", ""))
        return [jax.tree.leaves(each.copy) for each in results], results[0].counts


def cast(
    x: jax.Array,
    uses: Sequence[Use],
    context: Context,
    keys: Sequence[jax.Array | None],
    choice: Choice,
    named: bool = True,
) -> list[Result]:
    """Cast as `casting.cast_matrix` does, but give every copy the counts of the first.

    Unless the caller `named` the kernel, XLA's form runs where `per_shard` cannot split the work.
    """

    def unwrapped(amax: jax.Array, key_data: list) -> tuple[Context, list]:
        wrap = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
        return context._replace(amax=amax), jax.tree.map(wrap, key_data)

    def on_shard(shard: Shard, x: jax.Array, *rest: Any) -> list[Result]:
        return _cast_shard(shard, x, uses, *unwrapped(*rest), choice)

    def in_xla(x: jax.Array, *rest: Any) -> list[Result]:
        return casting.cast_matrix(x, uses, *unwrapped(*rest), XLA)

    def result_names(results: list[Result]) -> list:
        return [(stored_dimensions(each.copy, shards.AXES).names, "_") for each in results]

    key_data = jax.tree.map(jax.random.key_data, list(keys))
    names = " ".join(shards.AXES), "", ["_" for key in keys if key is not None]
    # The kernel finds its own scales, so a shard must hold whole blocks along both axes.
    block = max(max(copy.block, copy.points) for copy in map(casting.copy_for, uses))
    units = {name: whole_units(x.shape[axis], block) for axis, name in enumerate(shards.AXES)}
    portable = None if named else in_xla
    return per_shard(on_shard, (x, context.amax, key_data), names, result_names, units, portable)


def _cast_shard(
    shard: Shard,
    x: jax.Array,
    uses: Sequence[Use],
    context: Context,
    keys: Sequence[jax.Array | None],
    choice: Choice,
) -> list[Result]:
    from pallas_kernels.block_scaled import cast as kernels

    # The kernel's first copy has its blocks along the last axis.
    places = [1 - use.axis for use in uses]
    casts = dict(zip(places, (use.cast for use in uses), strict=True))
    rules = rules_of(uses)
    options = {"rules": rules, "interpret": choice.implementation == "interpret"}
    settings = jnp.zeros((2, kernels.SETTINGS), jnp.uint32)
    tensor_scales = {}
    if any(rule and rule.scales != "e8m0" for rule in rules):
        maxima = shards.largest(shard, per_device(kernels.maxima, x, **options), *shards.AXES)
        for place, each in casts.items():
            if each.scheme and each.scheme.two_level:
                tensor_scales[place], words = _scaling(amaxes.shared(maxima[place], context), each)
                settings = settings.at[place, :3].set(words)
    origin = shards.origin(shard, x)
    whole = shards.whole_shape(shard, x)
    for place, use, key in zip(places, uses, keys, strict=True):
        if key is not None:  # A seed's first word shifts its counters.
            first, _ = passes.first_counter(whole, casting.copy_for(use), origin)
            settings = settings.at[place, 3:].set(seed_of(key).at[0].add(first))
    copies, seen = per_device(kernels.cast, x, settings, counted=places[0], whole=whole, **options)
    amax = shards.largest(shard, seen.amax, *shards.AXES)
    lost = shard.sum((seen.saturated, seen.flushed), *shards.AXES)
    counts = counters.of_cast(amax, math.prod(whole), *lost)
    return [
        Result(_unpadded(copies[place], tensor_scales.get(place), use, x.shape), counts)
        for place, use in zip(places, uses, strict=True)
    ]


def _scaling(amax: jax.Array, cast: Cast) -> tuple[jax.Array, jax.Array]:
    """Return a copy's tensor scale, and the three words of the kernel's `Scaling`."""
    assert cast.scheme is not None
    tensor = given = tensor_scale(amax, cast.scheme)
    if cast.transformer_engine:
        given = scales.encoding_scale(amax, cast)
        tensor = divide(jnp.float32(1), given)
    codes = (code.astype(jnp.uint32) for code in storable_codes(tensor, cast.scheme))
    return tensor, jnp.stack([to_bits(given), *codes])


def _unpadded(copy: Any, tensor: jax.Array | None, use: Use, shape: tuple[int, ...]) -> QArray:
    scheme = use.cast.scheme
    assert scheme is not None and scheme.scale_format is not None
    rows = shape[1 - use.axis]
    length = casting.padded_length(shape, use)
    data = copy.codes[:rows, : packed_length(length, scheme.element.bits)]
    # Each row of a square repeats its scale.
    height = scheme.block[0] if isinstance(scheme.block, tuple) else 1
    blocks = scale_shape(scheme.block, (rows, length))[1]
    stored = copy.scales[:rows:height, :blocks].view(native_dtype(scheme.scale_format))
    return casting.assembled(data, stored, tensor, use, shape)
