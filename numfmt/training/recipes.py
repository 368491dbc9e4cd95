"""Recipes: hashable values that say how each tensor of a product is scaled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, TypeVar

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
_REDUCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "max": jnp.max,
    "most_recent": lambda history: history[0],
}


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DotState:
    """The state of one product, which `recipe.init_dot` makes. It is a pytree.

    Attributes:
      lhs: the state of the activations.
      rhs: the state of the weights.
      grad: the state of the result's gradient.
      recipe: the recipe that made it.

    Examples:
      >>> state = DelayedScaling().init_dot()
      >>> state.lhs.element.name, state.grad.element.name
      ('e4m3', 'e5m2')
    """

    lhs: ScalingState
    rhs: ScalingState
    grad: ScalingState
    _key: jax.Array | None
    # The probe exists only inside `value_and_grad`. It holds zeros, and its cotangent brings back
    # the gradient's counts. It has a last axis of 1, by which `misuse` knows it in a jaxpr.
    _probe: jax.Array | None
    recipe: "Recipe" = static()

    def __repr__(self) -> str:
        parts = "".join(f"  {name}={getattr(self, name)},\n" for name in ("lhs", "rhs", "grad"))
        return f"DotState(\n  {self.recipe},\n{parts})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe says how the tensors of a product are scaled. Use one of its subclasses.

    Attributes:
      forward: the format of activations and weights.
      backward: the format of gradients.

    Raises:
      ValueError: if a format lacks a sign, or has a range that the recipe's scales cannot serve.
    """

    forward: FormatLike = "e4m3"
    backward: FormatLike = "e4m3"

    def __post_init__(self) -> None:
        for name in "forward", "backward":
            object.__setattr__(self, name, self._checked(getattr(self, name)))

    def init(self, element: FormatLike | None = None) -> ScalingState:
        """Make the state of one tensor, for `cast`.

        Args:
          element: the format that the tensor is cast to; by default `forward`.

        Returns:
          A state that has seen nothing, and has a scale of 1.

        Raises:
          ValueError: if the format does not suit the recipe.

        Examples:
          >>> DelayedScaling(history=4).init("e5m2").history.tolist()
          [0.0, 0.0, 0.0, 0.0]
        """
        element = self._checked(self.forward if element is None else element)
        return initial(element, self._window)

    def init_dot(self, key: jax.Array | None = None) -> DotState:
        """Make the state of one product, for `dot_general`.

        Args:
          key: the seed of the stochastic rounding, if the recipe has any.

        Returns:
          A state that has seen nothing.

        Examples:
          >>> NVFP4Scaling().init_dot(jax.random.key(1)).grad.element.name
          'e2m1'
        """
        return DotState(self.init(), self.init(), self.init(self.backward), None, None, self)

    def cast(self, x: ArrayLike, state: ScalingState) -> tuple[QArray, ScalingState]:
        """Quantize one tensor along its last axis, as the recipe does activations.

        Args:
          x: the tensor.
          state: from `init`.

        Returns:
          The quantized tensor, and the state with this cast noted. Of several casts in one step,
          the state keeps the largest amax.

        Raises:
          TypeError: if the state is not from `init`, or was cast to another dtype.
          ValueError: if the state is a stack, or has another recipe's window.

        Examples:
          >>> recipe = CurrentScaling()
          >>> q, state = recipe.cast(jnp.array([2.0, -896.0]), recipe.init())
          >>> q.scale.item(), float(state.latest_amax)
          (2.0, 896.0)
        """
        self._check_state(state)
        return _cast(self, to_device(as_real(x)), state)

    def advance(self, state: Tree) -> Tree:
        """End a step, so that the amax that each state has noted enters its window.

        Args:
          state: a state from `init` or `init_dot`, or any pytree that holds some.

        Returns:
          The same tree, with each state advanced.

        Raises:
          ValueError: if the tree holds no state, or one of another recipe.

        Examples:
          >>> recipe = DelayedScaling(history=2)
          >>> q, state = recipe.cast(jnp.array([3.0]), recipe.init())
          >>> recipe.advance(state).history.tolist()
          [3.0, 0.0]
        """
        return _advance_each(state, self)

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        values |= {name: values.pop(name).name for name in ("forward", "backward")}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in values.items())})"

    @property
    def _window(self) -> int:
        """A state of this recipe keeps the amaxes of this many steps."""
        return 1

    def _scheme(self, element: Format, role: Role) -> Scheme:
        """Return the scheme of a tensor that has this element format and this role."""
        return Scheme(element, block="tensor")

    def _next_amax(self, history: jax.Array) -> jax.Array:
        """Reduce the window to the amax of the next step."""
        return history[0]

    def _amax_for(self, x: jax.Array, state: ScalingState, role: Role) -> jax.Array:
        """Return the value that a cast with one scale maps to the largest element."""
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
    """Each tensor has one scale, from the amaxes of earlier steps, as in Transformer Engine.

    Until a step has ended there is no such amax. FP8 activations and weights then have a scale of
    1. Gradients, and tensors in any other format, take their scale from their own values.

    Attributes:
      history: how many steps the window holds.
      margin: headroom above the amax, in powers of two.
      reduction: `"max"`, `"most_recent"`, or a function from the window (newest first, and zero
        where no step has come yet) to one amax. Where it gives zero the scale stays as it was.

    Raises:
      ValueError: if `history` is not positive, `margin` is beyond ±64, or `reduction` is unknown.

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
        reduce = self.reduction if callable(self.reduction) else _REDUCTIONS[self.reduction]
        amax = jnp.asarray(reduce(history), jnp.float32)
        if amax.size != 1:
            raise ValueError(f"reduction must return one amax, not an array of {amax.shape}")
        return amax.reshape(()) * 2.0**self.margin

    def _amax_for(self, x: jax.Array, state: ScalingState, role: Role) -> jax.Array:
        # FP8's range holds activations and weights at the first scale, which is 1. Gradients are
        # often far below it, and under that scale an integer format flushes all that is below 0.5.
        if state.element in (E4M3, E5M2) and role != "gradient":
            return state.amax
        return casting.fitted_at_first(x, state.amax, state.element)


@dataclasses.dataclass(frozen=True, repr=False)
class CurrentScaling(Recipe):
    """Each scale comes from the tensor that is being cast.

    Attributes:
      per: `"tensor"` for one scale, or `"row"` for one in each row along the contracted axis.

    Raises:
      ValueError: if `per` is neither.

    Examples:
      >>> recipe = CurrentScaling(per="row")
      >>> q, state = recipe.cast(jnp.ones((4, 256)), recipe.init())
      >>> q.scale.shape
      (4, 1)
    """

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
    """Each 1x128 of activations or gradients, and each 128x128 of weights, has a float32 scale.

    Examples:
      >>> recipe = BlockScaling()
      >>> q, state = recipe.cast(jnp.ones((4, 256)), recipe.init())
      >>> q.scale.shape
      (4, 2)
    """

    def _scheme(self, element: Format, role: Role) -> Scheme:
        block = (128, 128) if role == "weight" else 128
        return get_scheme("fp8-block", element=element, block=block)


@dataclasses.dataclass(frozen=True, repr=False)
class MXFP8Scaling(Recipe):
    """Each 32 values have a power of two as their scale, rounded up so that nothing clips.

    Examples:
      >>> recipe = MXFP8Scaling()
      >>> q, state = recipe.cast(jnp.ones((4, 256)), recipe.init())
      >>> q.scale.shape
      (4, 8)
    """

    def _scheme(self, element: Format, role: Role) -> Scheme:
        return get_scheme("mxfp8", element=element, scale="ceil")


@dataclasses.dataclass(frozen=True, repr=False)
class NVFP4Scaling(Recipe):
    """Weights are NVFP4 in blocks of 16x16, and activations and gradients in blocks of 1x16.

    Gradients round stochastically, under scales that clip nothing, so they are unbiased. Both
    operands of the weight-gradient product pass through a 16-point Hadamard transform.

    Attributes:
      seed: picks the transform's signs, and seeds the rounding if `init_dot` gets no key.

    Examples:
      >>> recipe = NVFP4Scaling()
      >>> q, state = recipe.cast(jnp.ones((4, 256)), recipe.init())
      >>> q.scale.shape
      (4, 16)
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
    """The forward pass sees each weight as `scheme` stores it: quantization-aware training.

    Gradients pass straight through, in full precision. The trained weights, quantized in the same
    scheme, are exactly those that the forward pass saw.

    Attributes:
      scheme: for the weights.
      activations: a scheme for the other operand, or None.

    Raises:
      ValueError: if `forward` or `backward` is given.

    Examples:
      >>> FakeQuantization("int4", activations="int8").activations.name
      'int8'
    """

    scheme: SchemeLike = "int4"
    activations: SchemeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.forward != E4M3 or self.backward != E4M3:
            raise ValueError("FakeQuantization takes schemes, and no forward or backward format")
        object.__setattr__(self, "scheme", get_scheme(self.scheme))
        if self.activations is not None:
            object.__setattr__(self, "activations", get_scheme(self.activations))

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

    `value_and_grad` does this itself, unless it is given `advance=False`.

    Args:
      state: a `DotState`, or any pytree that holds some.

    Returns:
      The same tree, with each state advanced.

    Raises:
      ValueError: if the tree holds no state, or one from `recipe.init`.

    Examples:
      >>> from numfmt.training import dot_general
      >>> x, state = jnp.full(4, 896.0), DelayedScaling().init_dot()
      >>> y, state = dot_general(x, x, (([0], [0]), ([], [])), state=state)
      >>> float(state.lhs.scale), float(advance(state).lhs.scale)
      (1.0, 2.0)
    """
    return _advance_each(state, None)


def _advance_each(tree: Tree, recipe: Recipe | None) -> Tree:
    def is_state(node: object) -> bool:
        return isinstance(node, DotState | ScalingState)

    def advance_one(node: object) -> object:
        if isinstance(node, DotState):
            check_recipe(node, recipe or node.recipe, "the state")
            lhs, rhs, grad = _advance_each((node.lhs, node.rhs, node.grad), node.recipe)
            return dataclasses.replace(node, lhs=lhs, rhs=rhs, grad=grad)
        if not isinstance(node, ScalingState):
            return node
        if recipe is None:
            raise ValueError("a state from recipe.init must be advanced by recipe.advance")
        recipe._check_state(node)
        return _advance(recipe, node)

    if not any(map(is_state, jax.tree.leaves(tree, is_leaf=is_state))):
        raise ValueError(f"there is no scaling state to advance in this {type(tree).__name__}")
    return jax.tree.map(advance_one, tree, is_leaf=is_state)


def init_stack(recipe: Recipe, number: int, stack: tuple[int, ...]) -> DotState:
    """Make the state of a product in layers that are stacked in the shape `stack`.

    Products with different numbers, and the layers of a stack, round with different random bits.
    """
    key = jax.random.fold_in(jax.random.key(getattr(recipe, "seed", 0)), number)
    if not stack:
        return recipe.init_dot(key)
    init = recipe.init_dot
    for _ in stack:
        init = jax.vmap(init)
    return init(jax.random.split(key, stack))


def is_dot_state(node: object) -> bool:
    return isinstance(node, DotState)


def dot_states_by_path(tree: object) -> dict[jax.tree_util.KeyPath, DotState]:
    """Find every `DotState` in a pytree."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_dot_state)
    return {path: node for path, node in nodes if is_dot_state(node)}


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
    """Refuse a product's state if any part of it was cast to another dtype."""
    for tensor in state.lhs, state.rhs, state.grad:
        check_types(tensor)


def check_single(state: ScalingState) -> None:
    """Refuse a stack of states where one state is needed."""
    if state.amax.ndim:
        raise ValueError(f"this is a stack of {state.amax.shape} states; scan or vmap over it")


@functools.partial(jax.jit, static_argnums=0)
def _advance(recipe: Recipe, state: ScalingState) -> ScalingState:
    return advanced(state, recipe._next_amax)


@functools.partial(jax.jit, static_argnums=0)
def _cast(recipe: Recipe, x: jax.Array, state: ScalingState) -> tuple[QArray, ScalingState]:
    check_single(state)
    x = lax.stop_gradient(x)
    scheme = recipe._scheme(state.element, "activation")
    if scheme.block == "tensor":
        q, counts = casting.cast_tensor(x, recipe._amax_for(x, state, "activation"), state.element)
    else:
        q, counts = casting.cast_blocks(x, scheme, -1, state.amax)
    return q, with_cast(state, counts)
