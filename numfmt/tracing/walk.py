"""One pass over a jaxpr, which finds and names its products."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from numfmt.tracing.views import View, followed

# What a variable is: part of a parameter, something that depends on the other arguments, or None.
ACTIVATION = "activation"
Role = View | str | None
KINDS = {"dot_general": "dot", "conv_general_dilated": "conv", "ragged_dot_general": "ragged_dot"}
CUSTOM_RULES = "custom_jvp_call", "custom_vjp_call"
CALLS = "jit", "closed_call", "core_call", "eval_jaxpr"
# These move a parameter's values, which then still bear its name.
_MOVING = "all_gather", "all_gather_invariant", "concatenate", "pad", "stack"


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One equation that multiplies, or that looks rows up.

    Attributes:
      weight: its operand that comes from a parameter, which is operand number `side`.
      scans: the number and length of each scan whose steps are layers with their own weights.
      repeats: how often it runs, over scans and devices. A while loop counts once.
      in_rule: whether a custom derivative rule stands for its derivative.
      obstacle: why it cannot be rewritten.
      body: the number of the call that it is in. One jaxpr may be called in many places.
    """

    name: str
    kind: str
    eqn: Any
    weight: View | None
    side: int
    scans: tuple[tuple[int, int], ...]
    repeats: int
    in_rule: bool
    obstacle: str | None
    body: int

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(length for _, length in self.scans)

    @property
    def flops(self) -> int:
        params, (lhs, rhs) = self.eqn.params, (var.aval for var in self.eqn.invars[:2])
        if self.kind == "gather":
            return 0
        if self.kind == "conv":
            summed = rhs.size // max(rhs.shape[params["dimension_numbers"].rhs_spec[0]], 1)
        else:
            summed = math.prod(lhs.shape[axis] for axis in dot_numbers(self.eqn)[0][0])
        return 2 * self.repeats * summed * self.eqn.outvars[0].aval.size


class Step(NamedTuple):
    """An equation. `views` are its results', if it only rearranges its first operand."""

    eqn: Any
    product: Product | None = None
    views: Sequence[View] | None = None
    bodies: Sequence["Body"] = ()
    number: int = 0


class Body(NamedTuple):
    jaxpr: Any
    consts: Sequence[Any]
    inputs: Sequence[Role]
    outputs: Sequence[Role]
    steps: list[Step]
    products: list[Product]


class _Place(NamedTuple):
    scope: tuple[str, ...] = ()
    scans: tuple[tuple[int, int], ...] = ()
    repeats: int = 1
    in_rule: bool = False
    obstacle: str | None = None
    body: int = -1


def walk(jaxpr: Any, inputs: Sequence[Role]) -> Body:
    return _Walker().body(jaxpr, inputs, _Place())


def dot_numbers(eqn: Any) -> Any:
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def scan_counts(eqn: Any) -> tuple[int, int]:
    """Of constants and of carried values."""
    if "num_carry" in eqn.params:  # before jax 0.11
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = map(len, eqn.params["ft_in"].unpack())
    return constants, carried


def unchanged(jaxpr: Any, first: int, count: int) -> list[bool]:
    """For each value that a loop carries, whether its body passes it on as it is."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return [jaxpr.invars[first + i] is jaxpr.outvars[i] for i in range(count)]


def ways(mesh: Any, names: Any) -> int:
    names = () if names is None else (names,) if isinstance(names, str) else names
    return math.prod(mesh.shape[name] for name in names)


class _Walker:
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.positions: collections.Counter[str] = collections.Counter()
        self.stacks: dict[str, list[tuple[int, ...]]] = collections.defaultdict(list)
        self.multiplies: dict[int, bool] = {}

    def body(self, closed: Any, inputs: Sequence[Role], place: _Place) -> Body:
        jaxpr = getattr(closed, "jaxpr", closed)
        roles: dict[Any, Role] = dict(zip(jaxpr.invars, inputs, strict=True))
        steps, products = [], []

        def role(var: Any) -> Role:
            return None if isinstance(var, Literal) else roles.get(var)

        for eqn in jaxpr.eqns:
            step, results = self.step(eqn, [*map(role, eqn.invars)], place)
            roles.update(zip(eqn.outvars, results, strict=True))
            steps.append(step)
            products += [step.product] if step.product else []
            products += [each for body in step.bodies for each in body.products]
        consts = getattr(closed, "consts", ())
        return Body(jaxpr, consts, inputs, [*map(role, jaxpr.outvars)], steps, products)

    def step(self, eqn: Any, roles: list[Role], place: _Place) -> tuple[Step, Sequence[Role]]:
        name, plain = eqn.primitive.name, ACTIVATION if ACTIVATION in roles else None
        views = [
            (role, var)
            for role, var in zip(roles, eqn.invars, strict=True)
            if isinstance(role, View)
        ]
        if name in KINDS:
            return Step(eqn, self.product(eqn, KINDS[name], roles, place)), [plain]
        if roles and isinstance(roles[0], View) and (results := followed(eqn, roles[0])):
            if name == "gather" and _gives_rows(eqn):
                return Step(eqn, self.product(eqn, "gather", roles[:1], place), results), [plain]
            return Step(eqn, None, results), results
        if (inner := [*jaxprs_in_params(eqn.params)]) and (
            views or any(map(self.has_products, inner))
        ):
            return self.call(eqn, roles, place._replace(scope=place.scope + scope_of(eqn)))
        if views and plain is None and len(eqn.outvars) == 1:
            shape = getattr(eqn.outvars[0].aval, "shape", None)
            alike = (view for view, var in views if name in _MOVING or var.aval.shape == shape)
            return Step(eqn), [next((view.name_only() for view in alike), None)]
        return Step(eqn), [plain] * len(eqn.outvars)

    def has_products(self, jaxpr: Any) -> bool:
        if id(jaxpr) not in self.multiplies:
            self.multiplies[id(jaxpr)] = any(
                eqn.primitive.name in KINDS
                or any(map(self.has_products, jaxprs_in_params(eqn.params)))
                for eqn in jaxpr.eqns
            )
        return self.multiplies[id(jaxpr)]

    def product(self, eqn: Any, kind: str, roles: list[Role], place: _Place) -> Product:
        def claim(side: int) -> tuple[int, ...]:
            """Of two parameters, the weight is the kernel, the matrix, or else the right one."""
            role = roles[side]
            is_view = isinstance(role, View) and (kind in ("dot", "gather") or side == 1)
            origins = {f.origin for f in getattr(role, "factors", None) or ()}
            return is_view, min(len(origins), 2), side

        side = max(range(len(roles[:2])), key=claim)
        weight: Any = roles[side] if claim(side)[0] else None
        scans = weight.scans if weight else place.scans
        if weight:
            stack, known = tuple(length for _, length in scans), self.stacks[weight.name]
            known += [stack] * (stack not in known)
            name = weight.name + f"#{known.index(stack) + 1}" * (stack != known[0])
        else:
            stem = "/".join([*place.scope, *scope_of(eqn), kind])
            name = f"{stem}_{self.positions[stem]}"
            self.positions[stem] += 1
        obstacle = place.obstacle or _obstacle(eqn, kind)
        return Product(
            name, kind, eqn, weight, side, scans, place.repeats, place.in_rule, obstacle, place.body
        )

    def call(self, eqn: Any, roles: list[Role], place: _Place) -> tuple[Step, Sequence[Role]]:
        name, params, number = eqn.primitive.name, eqn.params, next(self.numbers)
        place = place._replace(body=number)
        plain = ACTIVATION if ACTIVATION in roles else None
        if name == "scan":
            bodies = [self.scan(eqn, roles, place, number)]
        elif name == "while":
            tests, own = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carried = _carried(params["body_jaxpr"], own - tests, roles[own:])
            in_test = place._replace(obstacle="it is in the condition of a while loop")
            bodies = [
                self.body(params["cond_jaxpr"], roles[:tests] + carried, in_test),
                self.body(params["body_jaxpr"], roles[tests:own] + carried, place),
            ]
        elif name == "cond":
            bodies = [self.body(branch, roles[1:], place) for branch in params["branches"]]
        elif name == "shard_map":
            mesh = params["mesh"]
            inputs = [*map(_on_one_device, roles, params["in_specs"], [mesh] * len(roles))]
            repeats = place.repeats * ways(mesh, params["newly_manual_axes"])
            bodies = [self.body(params["jaxpr"], inputs, place._replace(repeats=repeats))]
        elif name in (*CALLS, *CUSTOM_RULES, "remat2"):
            place = place._replace(in_rule=place.in_rule or name in CUSTOM_RULES)
            bodies = [self.body(params.get("jaxpr") or params["call_jaxpr"], roles, place)]
        else:
            place = place._replace(obstacle=f"it is inside {name}")
            bodies = [
                self.body(
                    each,
                    roles if len(each.invars) == len(roles) else [plain] * len(each.invars),
                    place,
                )
                for each in jaxprs_in_params(params)
            ]
        results: Sequence[Role] = [plain] * len(eqn.outvars)
        if name in CALLS:
            results = bodies[0].outputs
        elif name in (*CUSTOM_RULES, "remat2"):
            results = [r.name_only() if isinstance(r, View) else r for r in bodies[0].outputs]
        return Step(eqn, None, None, bodies, number), results

    def scan(self, eqn: Any, roles: list[Role], place: _Place, number: int) -> Body:
        (constants, count), jaxpr, length = (
            scan_counts(eqn),
            eqn.params["jaxpr"],
            eqn.params["length"],
        )
        steps = [
            role.but(takes=(), scans=(*role.scans, (number, length))).indexed(
                0, lambda index: index
            )
            if isinstance(role, View)
            else role
            for role in roles[constants + count :]
        ]
        if any(isinstance(role, View) for role in steps):
            place = place._replace(scans=(*place.scans, (number, length)))
        carried = _carried(jaxpr, constants, roles[constants : constants + count])
        place = place._replace(repeats=place.repeats * length)
        return self.body(jaxpr, [*roles[:constants], *carried, *steps], place)


def _carried(jaxpr: Any, first: int, roles: list[Role]) -> list[Role]:
    same = unchanged(jaxpr, first, len(roles))
    return [role if stays else ACTIVATION for role, stays in zip(roles, same, strict=True)]


def _on_one_device(role: Role, spec: Any, mesh: Any) -> Role:
    if not isinstance(role, View):
        return role
    for axis, count in enumerate(ways(mesh, names) for names in spec):
        if count == 1 or role.factors is None:
            continue
        size = role.factors[at := role.axes[axis][0]].size
        role = role.name_only() if size % count else role.shortened(at, size // count)
    return role


def _gives_rows(eqn: Any) -> bool:
    """Whole matrices, such as experts, are still weights."""
    return sum(size > 1 for size in eqn.params["slice_sizes"]) < 2


def scope_of(eqn: Any) -> tuple[str, ...]:
    """Without transforms, and the scope that einsum makes of its subscripts."""
    entries = eqn.source_info.name_stack.stack
    return tuple(e.name for e in entries if type(e).__name__ == "Scope" and "->" not in e.name)


def _obstacle(eqn: Any, kind: str) -> str | None:
    dtypes = [var.aval.dtype for var in eqn.invars[: 1 if kind == "gather" else 2]]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return "its operands are not both floats"
    if kind == "conv" and eqn.params["batch_group_count"] != 1:
        return "it has batch groups"
    if kind == "ragged_dot":
        numbers, ((inner, _), (batch, _)) = (
            eqn.params["ragged_dot_dimension_numbers"],
            dot_numbers(eqn),
        )
        usual = eqn.invars[0].aval.ndim == 2 and [*numbers.lhs_ragged_dimensions, *inner] == [0, 1]
        if not usual or batch or eqn.params["group_offset"] is not None:
            return "it is not of the form [rows, in] by [groups, in, out]"
    return None
