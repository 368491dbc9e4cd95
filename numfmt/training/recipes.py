"""Recipes: hashable values that say how each tensor of a product is scaled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.formats import Format, get_format
from numfmt.formats.registry import E4M3, E5M2, FormatLike
from numfmt.formats.widening import as_real, to_device
from numfmt.quant import QArray, Scheme, get_scheme, quantize
from numfmt.quant.qarray import static
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.serialization import serializable
from numfmt.training import casting
from numfmt.training.state import ScalingState, advanced, check_types, initial, with_cast

Tree = TypeVar("Tree")
Role = Literal["activation", "weight", "gradient"]
_REDUCTIONS = {"max": jnp.max, "most_recent": lambda history: history[0]}


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DotState:
    """The state of one product, from `recipe.init_dot`: its operands' and its gradient's."""

    lhs: ScalingState
    rhs: ScalingState
    grad: ScalingState
    _key: jax.Array | None
    # Only inside `value_and_grad`: zeros, whose cotangent brings back the gradient's counts.
    # It has a last axis of 1, by which `misuse` knows it in a jaxpr.
    _probe: jax.Array | None
    recipe: "Recipe" = static()

    def __repr__(self) -> str:
        parts = "".join(f"  {name}={getattr(self, name)},\n" for name in ("lhs", "rhs", "grad"))
        return f"DotState(\n  {self.recipe},\n{parts})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all recipes share.

    Attributes:
      forward: the format of activations and weights.
      backward: the format of gradients.
    """

    forward: FormatLike = "e4m3"
    backward: FormatLike = "e4m3"

    def __post_init__(self) -> None:
        for name in "forward", "backward":
            object.__setattr__(self, name, self._checked(getattr(self, name)))

    def init(self, element: FormatLike | None = None) -> ScalingState:
        """The state of one tensor, which is cast to `element`; by default to `forward`."""
        element = self._checked(self.forward if element is None else element)
        return initial(element, self._window)

    def init_dot(self, key: jax.Array | None = None) -> DotState:
        """The state for one `dot_general`. `key` seeds stochastic rounding, if there is any."""
        return DotState(self.init(), self.init(), self.init(self.backward), None, None, self)

    def cast(self, x: ArrayLike, state: ScalingState) -> tuple[QArray, ScalingState]:
        """Quantize `x` along its last axis, and note its amax in the state by maximum."""
        self._check_state(state)
        return _cast(self, to_device(as_real(x)), state)

    def advance(self, state: Tree) -> Tree:
        """End a step for each state in a pytree: the noted amax enters the window."""
        return _advance_each(state, self)

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        values |= {name: values.pop(name).name for name in ("forward", "backward")}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in values.items())})"

    @property
    def _window(self) -> int:
        return 1

    def _scheme(self, element: Format, role: Role) -> Scheme:
        return Scheme(element, block="tensor")

    def _next_amax(self, history: jax.Array) -> jax.Array:
        return history[0]

    def _amax_for(self, x: jax.Array, state: ScalingState, role: Role) -> jax.Array:
        """What a cast with one scale maps to the largest element."""
        return casting.current_amax(x, state.amax, state.element)

    def _checked(self, element: FormatLike) -> Format:
        fmt = get_format(element)
        if fmt.min >= 0:
            raise ValueError(
                f"{type(self).__name__} needs a format with both signs, not {fmt.name}"
            )
        self._scheme(fmt, "activation")  # which refuses a range that no scale can serve
        return fmt

    def _check_state(self, state: ScalingState) -> None:
        if not isinstance(state, ScalingState):
            raise TypeError(f"expected a state from recipe.init, not {type(state).__name__}")
        check_types(state)
        if state.history.shape[-1] != self._window:
            raise ValueError(
                f"this state keeps {state.history.shape[-1]} amaxes, so it is not from {self}"
            )


@dataclasses.dataclass(frozen=True, repr=False)
class DelayedScaling(Recipe):
    """One scale a tensor, from the amaxes of earlier steps, as in Transformer Engine.

    Until a step has ended there is no such amax. FP8 activations and weights then have a scale of
    1. Gradients, and tensors in any other format, take their scale from their own values.

    Attributes:
      history: how many steps the window holds.
      margin: headroom above the amax, in powers of two.
      reduction: `"max"`, `"most_recent"`, or a function from the window (newest first, and zero
        where no step has come yet) to one amax. Where it gives zero the scale stays as it was.

    Examples:
      >>> recipe = DelayedScaling(history=16)
      >>> q, state = recipe.cast(jnp.array([1.0, -896.0]), recipe.init("e4m3"))
      >>> float(state.saturation), float(recipe.advance(state).scale)
      (0.5, 2.0)
    """

    history: int = 1024
    margin: float = 0
    reduction: Literal["max", "most_recent"] | Callable[[jax.Array], jax.Array] = "max"
    backward: FormatLike = dataclasses.field(default="e5m2", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.history, "__index__") or self.history < 1:
            raise ValueError(f"history must be a positive integer, not {self.history!r}")
        if not -64 <= self.margin <= 64:
            raise ValueError(f"margin counts powers of two, from -64 to 64, not {self.margin}")
        if not callable(self.reduction) and self.reduction not in _REDUCTIONS:
            raise ValueError(
                f"reduction must be 'max', 'most_recent' or a function, not {self.reduction!r}"
            )

    @property
    def _window(self) -> int:
        return self.history

    def _next_amax(self, history: jax.Array) -> jax.Array:
        reduce: Any = self.reduction if callable(self.reduction) else _REDUCTIONS[self.reduction]
        amax = jnp.asarray(reduce(history), jnp.float32)
        if amax.size != 1:
            raise ValueError(f"reduction must return one amax, not an array of {amax.shape}")
        return amax.reshape(()) * 2.0**self.margin

    def _amax_for(self, x: jax.Array, state: ScalingState, role: Role) -> jax.Array:
        # FP8's range holds activations and weights at the first scale, which is 1. Gradients are
        # often far below it, and under that scale an integer format flushes all that is below 0.5.
        if state.element in (E4M3, E5M2) and role != "gradient":
            return state.amax
        return lax.cond(
            state.amax == state.element.max,
            lambda: casting.fitted_amax(x, state.amax, state.element),
            lambda: state.amax,
        )


@dataclasses.dataclass(frozen=True, repr=False)
class CurrentScaling(Recipe):
    """Scales from the tensor being cast: one in all, or one a row along each contracted axis."""

    per: Literal["tensor", "row"] = "tensor"
    backward: FormatLike = dataclasses.field(default="e5m2", kw_only=True)

    def __post_init__(self) -> None:
        if self.per not in ("tensor", "row"):
            raise ValueError(f"per must be 'tensor' or 'row', not {self.per!r}")
        super().__post_init__()

    def _scheme(self, element: Format, role: Role) -> Scheme:
        return get_scheme("fp8" if self.per == "row" else "fp8-tensor", element=element)


@dataclasses.dataclass(frozen=True, repr=False)
class BlockScaling(Recipe):
    """A float32 scale for each 1x128 of activations and gradients, and each 128x128 of weights."""

    def _scheme(self, element: Format, role: Role) -> Scheme:
        block = (128, 128) if role == "weight" else 128
        return get_scheme("fp8-block", element=element, block=block)


@dataclasses.dataclass(frozen=True, repr=False)
class MXFP8Scaling(Recipe):
    """A power of two for each 32 values, rounded up so that nothing clips."""

    def _scheme(self, element: Format, role: Role) -> Scheme:
        return get_scheme("mxfp8", element=element, scale="ceil")


@dataclasses.dataclass(frozen=True, repr=False)
class NVFP4Scaling(Recipe):
    """NVFP4 in blocks of 16x16 for weights and 1x16 elsewhere.

    Gradients round stochastically, under scales that clip nothing, so they are unbiased. Both
    operands of the weight-gradient product pass through a 16-point Hadamard transform.

    Attributes:
      seed: picks the transform's signs, and seeds the rounding if `init_dot` gets no key.
    """

    seed: int = 0
    forward: FormatLike = dataclasses.field(default="e2m1", kw_only=True)
    backward: FormatLike = dataclasses.field(default="e2m1", kw_only=True)

    def init_dot(self, key: jax.Array | None = None) -> DotState:
        key = jax.random.key(self.seed) if key is None else key
        return dataclasses.replace(super().init_dot(), _key=jax.random.bits(key, (2,), jnp.uint32))

    def _scheme(self, element: Format, role: Role) -> Scheme:
        block = (16, 16) if role == "weight" else 16
        rule = "ceil" if role == "gradient" else "absmax"
        return get_scheme("nvfp4", element=element, block=block, scale=rule)


@dataclasses.dataclass(frozen=True, repr=False)
class FakeQuantization(Recipe):
    """Quantization-aware training: the forward pass sees each weight as `scheme` would store it.

    Gradients pass straight through, in full precision. The trained weights, quantized in the same
    scheme, are exactly those that the forward pass saw.

    Attributes:
      scheme: for the weights.
      activations: a scheme for the other operand, or None.
    """

    scheme: SchemeLike = "int4"
    activations: SchemeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.forward, self.backward) != (get_format("e4m3"),) * 2:
            raise ValueError("FakeQuantization takes schemes, and no forward or backward format")
        object.__setattr__(self, "scheme", get_scheme(self.scheme))
        object.__setattr__(self, "activations", self.activations and get_scheme(self.activations))

    def cast(self, x: ArrayLike, state: ScalingState) -> tuple[QArray, ScalingState]:
        self._check_state(state)
        check_single(state)
        x = to_device(as_real(x))
        q = quantize(x, self.scheme)
        return q, with_cast(state, casting.counted(x, q))

    def __repr__(self) -> str:
        return f"FakeQuantization({self.scheme}, activations={self.activations})"


def advance(state: Tree) -> Tree:
    """End a step for each `DotState` in a pytree, by its own recipe.

    Returns:
      The tree, with each state advanced.

    Raises:
      ValueError: if it holds no state.
    """
    return _advance_each(state, None)


def _advance_each(tree: Tree, recipe: Recipe | None) -> Tree:
    def is_state(node: Any) -> bool:
        return isinstance(node, DotState | ScalingState)

    def advance_one(node: Any) -> Any:
        if isinstance(node, DotState):
            check_recipe(node, recipe or node.recipe, "the state")
            parts = _advance_each((node.lhs, node.rhs, node.grad), node.recipe)
            return dataclasses.replace(node, lhs=parts[0], rhs=parts[1], grad=parts[2])
        if not isinstance(node, ScalingState):
            return node
        if recipe is None:
            raise ValueError("a state from recipe.init must be advanced by recipe.advance")
        recipe._check_state(node)
        return _advance(recipe, node)

    if not any(map(is_state, jax.tree.leaves(tree, is_leaf=is_state))):
        raise ValueError(f"there is no scaling state to advance in this {type(tree).__name__}")
    return jax.tree.map(advance_one, tree, is_leaf=is_state)


def check_recipe(state: DotState, recipe: Recipe, name: str) -> None:
    """Refuse a state of another recipe, which would run in place of the one that was named."""
    if not isinstance(state, DotState):
        raise TypeError(f"{name} must be a DotState, not a {type(state).__name__}")
    if state.recipe != recipe:
        raise ValueError(
            f"{name} was made for {state.recipe}, but the recipe here is {recipe}; "
            "nf.training.carry_over(old, new) moves its amaxes into a state of the new recipe"
        )


def check_dot_types(state: DotState) -> None:
    for tensor in state.lhs, state.rhs, state.grad:
        check_types(tensor)


def check_single(state: ScalingState) -> None:
    if state.amax.ndim:
        raise ValueError(f"this is a stack of {state.amax.shape} states; scan or vmap over it")


@functools.partial(jax.jit, static_argnums=0)
def _advance(recipe: Recipe, state: ScalingState) -> ScalingState:
    return advanced(state, recipe._next_amax)


@functools.partial(jax.jit, static_argnums=0)
def _cast(recipe: Recipe, x: jax.Array, state: ScalingState) -> tuple[QArray, ScalingState]:
    check_single(state)
    x, scheme = lax.stop_gradient(x), recipe._scheme(state.element, "activation")
    if scheme.block == "tensor":
        q, seen = casting.cast_tensor(x, recipe._amax_for(x, state, "activation"), state.element)
    else:
        q, seen = casting.cast_blocks(x, scheme, -1, state.amax)
    return q, with_cast(state, seen)
