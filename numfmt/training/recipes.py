"""`Recipe`: a hashable value that says how each operand of the three products is cast."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.emulation import accumulators
from numfmt.emulation import linear as emulated
from numfmt.formats import Format, get_format
from numfmt.formats.registry import FP32, FormatLike
from numfmt.formats.rounding import check_rounding
from numfmt.formats.widening import as_real, to_device
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.training import casting, casts
from numfmt.training.casts import Cast, Delayed
from numfmt.training.dot_state import DotState, Role, Tree, advance_each, check_single
from numfmt.training.state import ScalingState, check_types, initial, with_cast

CastLike = Cast | Scheme | FormatLike | None
Overrides = Mapping[str, CastLike] | tuple[tuple[str, CastLike], ...]
Operand = tuple[str, Role]  # a product, and the role of one of its two operands

# The roles of each product's left and right operand.
PRODUCTS: dict[str, tuple[Role, Role]] = {
    "output": ("activations", "weights"),
    "input_gradient": ("gradients", "weights"),
    "weight_gradient": ("activations", "gradients"),
}
# The two products in which each role takes part, and the axis of its matrix that each contracts.
AXES: dict[Role, dict[str, int]] = {
    "activations": {"output": 1, "weight_gradient": 0},
    "weights": {"output": 0, "input_gradient": 1},
    "gradients": {"input_gradient": 1, "weight_gradient": 0},
}
FORWARD: Literal["forward"] = "forward"
_LAST_STEP = Delayed(1, reduction="most_recent")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Recipe:
    """A recipe says how a product `x @ w`, and the two products of its gradient, are computed.

    A role takes a scheme, a format, a `Cast`, or None for full precision. Its tensor is cast for
    each of its two products, along the axis that the product contracts. Two recipes are equal if
    they cast alike, so a preset equals the `Recipe` that spells it out.

    Attributes:
      activations: the cast of `x`.
      weights: the cast of `w`.
      gradients: the cast of the result's gradient, `dy`. With None, the backward pass runs in full
        precision, on the `x` and `w` that the forward pass saw.
      output: a dict from role to cast, which overrides the operands of `x @ w`.
      input_gradient: the same for `dy @ w.T`. Here and in `weight_gradient`, `"forward"` stands
        for the values that the forward pass saw, with no further rounding.
      weight_gradient: the same for `x.T @ dy`.
      seed: picks the signs of Hadamard transforms, and seeds the stochastic rounding if `init_dot`
        gets no key.
      accumulator: sums all three products as `emulation.matmul` does: a card's name, an
        `Accumulator` or a format. With None they have float32 sums.

    Raises:
      ValueError: if a cast is not valid, or two do not go together. The message names the role.

    Examples:
      >>> recipe = Recipe(activations="fp8", weights="fp8", gradients="mxfp4")
      >>> recipe = recipe.replace(weight_gradient={"gradients": "bf16"})
      >>> recipe.operands["weight_gradient", "gradients"]
      Cast(bf16)
    """

    activations: CastLike = None
    weights: CastLike = None
    gradients: CastLike = None
    output: Overrides = ()
    input_gradient: Overrides = ()
    weight_gradient: Overrides = ()
    seed: int = 0
    accumulator: Any = None

    # Whether `transform` rounds each whole parameter as it would be stored, and can export it.
    _stores_weights: ClassVar[bool] = False
    # The role that `init` and `cast` stand for.
    _role_of_cast: ClassVar[Role] = "activations"

    def __post_init__(self) -> None:
        for role in AXES:
            object.__setattr__(self, role, _checked(getattr(self, role), role))
        for product in PRODUCTS:
            object.__setattr__(self, product, _checked_overrides(getattr(self, product), product))
        for role in AXES:
            self._check_one_window(role)
        if self.accumulator is not None:
            object.__setattr__(self, "accumulator", accumulators.resolved(self.accumulator))
            for product in PRODUCTS:
                self._check_accumulator(product)

    @functools.cached_property
    def operands(self) -> Mapping[Operand, Cast | Literal["forward"]]:
        """The cast of each of the six operands, by product and role."""
        return {
            (product, role): cast
            for product in PRODUCTS
            for role, cast in self._operands_of(product).items()
        }

    def replace(self, **changes: Any) -> "Recipe":
        """Return a plain `Recipe` with some of its fields changed.

        Args:
          **changes: fields of `Recipe`. A role's new cast holds in both of its products, and
            `gradients=None` in the whole backward pass. New overrides join those that are left.

        Returns:
          The new recipe.

        Raises:
          ValueError: as `Recipe` does.

        Examples:
          >>> import numfmt as nf
          >>> nf.MXFP8Scaling().replace(gradients=None) == nf.MXFP8Scaling(backward=None)
          True
        """
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        ends_backward = "gradients" in changes and changes["gradients"] is None
        for product in PRODUCTS:
            kept = {role: cast for role, cast in fields[product] if role not in changes}
            if ends_backward and product != "output":
                kept = {}
            changes[product] = kept | dict(_checked_overrides(changes.get(product, ()), product))
        return Recipe(**fields | changes)

    def init(self, element: FormatLike | None = None) -> ScalingState:
        """Make the state of one tensor, for `cast`.

        Args:
          element: the format that the tensor is cast to; by default that of the activations.

        Returns:
          A state that has seen nothing, and has a scale of 1.

        Raises:
          ValueError: if the format does not suit the recipe.

        Examples:
          >>> import numfmt as nf
          >>> nf.DelayedScaling(history=4).init("e5m2").history.tolist()
          [0.0, 0.0, 0.0, 0.0]
        """
        role = self._role_of_cast
        if element is None:
            return self._initial(role)
        element = get_format(element)
        if element.min >= 0:
            raise ValueError(f"{role}: use a format with both signs, not {element.name}")
        self._lone_cast(element)  # which refuses a range that no scale can serve
        return initial(element, self._delay(role).history)

    def init_dot(self, key: jax.Array | None = None) -> DotState:
        """Make the state of one product, for `dot_general`.

        Args:
          key: the seed of the stochastic rounding, if the recipe has any.

        Returns:
          A state that has seen nothing.

        Examples:
          >>> import numfmt as nf
          >>> nf.NVFP4Scaling().init_dot(jax.random.key(1)).grad.element.name
          'e2m1'
        """
        key_data = None
        if any(map(self._is_stochastic, AXES)):
            key = jax.random.key(self.seed) if key is None else key
            key_data = jax.random.bits(key, (2,), jnp.uint32)
        lhs, rhs, grad = map(self._initial, AXES)
        return DotState(lhs, rhs, grad, key_data, None, self)

    def cast(
        self, x: ArrayLike, state: ScalingState, key: jax.Array | None = None
    ) -> tuple[QArray, ScalingState]:
        """Quantize one tensor along its last axis, as the forward pass does activations.

        Args:
          x: the tensor.
          state: from `init`.
          key: a random key, if that cast is stochastic.

        Returns:
          The quantized tensor, and the state with this cast noted. Of several casts in one step,
          the state keeps the largest amax.

        Raises:
          TypeError: if the state is not from `init`, or was cast to another dtype.
          ValueError: if the state is a stack, or has another recipe's window; or if the forward
            pass does not quantize activations, or rotates them.

        Examples:
          >>> import numfmt as nf
          >>> recipe = nf.CurrentScaling()
          >>> q, state = recipe.cast(jnp.array([2.0, -896.0]), recipe.init())
          >>> q.scale.item(), float(state.latest_amax)
          (2.0, 896.0)
        """
        self._check_state(state, self._role_of_cast)
        check_single(state)
        cast = self._lone_cast(state.element)
        check_rounding(cast.rounding, key)
        return _cast(cast, to_device(as_real(x)), state, key)

    def advance(self, state: Tree) -> Tree:
        """End a step, so that the amax that each state has noted enters its window.

        Args:
          state: a state from `init` or `init_dot`, or any pytree that holds some.

        Returns:
          The same tree, with each state advanced.

        Raises:
          ValueError: if the tree holds no state, or one of another recipe.

        Examples:
          >>> import numfmt as nf
          >>> recipe = nf.DelayedScaling(history=2)
          >>> q, state = recipe.cast(jnp.array([3.0]), recipe.init())
          >>> recipe.advance(state).history.tolist()
          [3.0, 0.0]
        """
        return advance_each(state, self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        parts = [f"{role}={_text(getattr(self, role))}" for role in AXES]
        for product in PRODUCTS:
            pairs = [f"{role!r}: {_text(cast)}" for role, cast in getattr(self, product)]
            if pairs:
                parts.append(f"{product}={{{', '.join(pairs)}}}")
        if self.seed:
            parts.append(f"seed={self.seed}")
        if self.accumulator is not None:
            parts.append(f"accumulator={self.accumulator!r}")
        return f"Recipe({', '.join(parts)})"

    @functools.cached_property
    def _identity(self) -> tuple:
        return *self.operands.values(), self.seed, self.accumulator, self._stores_weights

    def _operands_of(self, product: str) -> dict[Role, Any]:
        """Apply a product's overrides, and give both of its operands the same transform."""
        given: dict[Role, Any] = {role: getattr(self, role) for role in PRODUCTS[product]}
        if product != "output" and self.gradients is None:
            given |= {role: FORWARD for role in given if role != "gradients"}
        given |= dict(getattr(self, product))
        own = {role: _as_cast(each) for role, each in given.items() if each != FORWARD}
        transforms = {cast.hadamard.with_signs(self.seed) for cast in own.values() if cast.hadamard}
        if len(transforms) > 1:
            raise ValueError(
                f"{' and '.join(given)} meet in the {product} product, so they need the same "
                f"Hadamard transform, not {' and '.join(str(c.hadamard) for c in own.values())}"
            )
        hadamard = next(iter(transforms), None)
        return given | {r: dataclasses.replace(cast, hadamard=hadamard) for r, cast in own.items()}

    def _casts(self, role: Role) -> dict[str, Cast]:
        """Return the casts of a role by product, without one that reuses the forward pass's."""
        each = {product: self.operands[product, role] for product in AXES[role]}
        return {product: cast for product, cast in each.items() if cast != FORWARD}

    def _is_stochastic(self, role: Role) -> bool:
        return any(cast.rounding == "stochastic" for cast in self._casts(role).values())

    def _delayed_casts(self, role: Role) -> list[Cast]:
        return [cast for cast in self._casts(role).values() if cast.delayed]

    def _delay(self, role: Role) -> Delayed:
        """Return the window of a role's state. Under current scaling it only informs."""
        return next((c.delayed for c in self._casts(role).values() if c.delayed), _LAST_STEP)

    def _initial(self, role: Role) -> ScalingState:
        ranked = *self._delayed_casts(role), *self._casts(role).values()
        element = next((cast.scheme.element for cast in ranked if cast.scheme), FP32)
        return initial(element, self._delay(role).history)

    def _check_one_window(self, role: Role) -> None:
        kinds = {(c.delayed, c.scheme and c.scheme.element) for c in self._delayed_casts(role)}
        if len(kinds) > 1:
            raise ValueError(
                f"{role} have one window of amaxes, so their two delayed casts need the same "
                "element format and the same Delayed settings"
            )

    def _check_accumulator(self, product: str) -> None:
        """Refuse schemes that the accumulator cannot take. A dense operand's type comes later."""
        roles = PRODUCTS[product]
        casts = [self._casts(role).get(product) for role in roles]
        schemes = [cast.scheme for cast in casts if cast and cast.scheme]
        obstacle = len(schemes) == 2 and emulated.why_not(self.accumulator, *schemes)
        if obstacle:
            raise ValueError(f"{' and '.join(roles)} in the {product} product: {obstacle}")

    def _lone_cast(self, element: Format) -> Cast:
        """Return the cast that the method `cast` applies, for a state of this format."""
        role = self._role_of_cast
        cast = self._casts(role)["output"]
        if cast.scheme is None or cast.hadamard:
            raise ValueError(f"cast needs {role} that are quantized and not rotated, not {cast}")
        if element == cast.scheme.element:
            return cast
        return dataclasses.replace(cast, scheme=get_scheme(cast.scheme, element=element))

    def _check_state(self, state: ScalingState, role: Role) -> None:
        if not isinstance(state, ScalingState):
            raise TypeError(f"expected a state from recipe.init, not {type(state).__name__}")
        check_types(state)
        if state.history.shape[-1] != self._delay(role).history:
            raise ValueError(
                f"this state keeps {state.history.shape[-1]} amaxes, so it is not from {self}"
            )


def _checked(given: CastLike, place: str) -> Cast | Scheme | None:
    """Look up a role's scheme and check its cast. An error starts with `place`."""
    try:
        cast = _as_cast(given)
        casts.check(cast)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from None
    return cast.scheme if cast == Cast(cast.scheme) else cast


def _checked_overrides(given: Overrides, product: str) -> tuple[tuple[str, Any], ...]:
    """Check a product's overrides, and turn them into pairs, which can be hashed."""
    roles = PRODUCTS[product]
    pairs = tuple(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, tuple) or not all(isinstance(pair, tuple) for pair in pairs):
        raise TypeError(f"{product} takes a dict such as {{{roles[0]!r}: 'bf16'}}, not {given!r}")
    checked: dict[str, Any] = {}
    for role, cast in pairs:
        if role not in roles:
            raise ValueError(f"the {product} product has {' and '.join(roles)}, and no {role}")
        place = f"{role} in the {product} product"
        reuses = isinstance(cast, str) and cast == FORWARD
        if reuses and (product == "output" or role == "gradients"):
            raise ValueError(f"{place}: there is no earlier cast for 'forward' to reuse")
        checked[role] = FORWARD if reuses else _checked(cast, place)
    return tuple((role, checked[role]) for role in roles if role in checked)


def _as_cast(given: CastLike) -> Cast:
    return given if isinstance(given, Cast) else Cast(given)


def _text(given: Cast | Scheme | str | None) -> str:
    return casts.scheme_text(given) if isinstance(given, Scheme) else repr(given)


@functools.partial(jax.jit, static_argnums=0)
def _cast(
    cast: Cast, x: jax.Array, state: ScalingState, key: jax.Array | None
) -> tuple[QArray, ScalingState]:
    q, counts = casting.cast_tensor(lax.stop_gradient(x), cast, state.amax, key)
    return q, with_cast(state, counts)
