"""A check of a kernel's waits and fences, from its jaxpr.

The interpreter runs no `wgmma_wait` and no `cp.async`. Here each warpgroup of a block follows its
real control flow, with scalars only, and every access to shared memory or to an accumulator is
held against the earlier ones with vector clocks. These are faults:

- an access that overlaps an unfinished copy or wgmma, where either writes;
- TMA or a wgmma after a plain access, where either writes, with no fence between;
- any other such pair with no barrier between, as different threads may make the two;
- a read of what nothing wrote, a copy that leaves bounds that it promised to keep, a deadlock,
  and a block that ends with work in flight.
"""

import collections
import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

ASYNC_PROXY = "TMA load", "TMA store", "wgmma"


class Fault(AssertionError):
    pass


@dataclasses.dataclass(eq=False)
class Buffer:
    aval: Any
    values: Any = None  # of an operand that steers the kernel
    accesses: list = dataclasses.field(default_factory=list)
    written: int = 0
    phases: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    @property
    def space(self):
        return str(self.aval.memory_space).lower()


@dataclasses.dataclass(eq=False)
class Access:
    """The last three are times, as (clock, tick), or None until then."""

    kind: str
    writes: bool
    elements: int  # a bit for each
    done: Any = None
    met: Any = None  # by all threads of its warpgroup
    fenced: Any = None


def check(function, *arguments, known=()):
    """Check the first and last block of each kernel that `function` launches.

    `known` are arrays whose values a kernel branches on; they are matched by shape and dtype.
    Returns each warpgroup's copies, waits and fences, in order.
    """
    traces = []
    for launch in _launches(jax.make_jaxpr(function)(*arguments).jaxpr):
        (mesh,), (jaxpr,) = launch.params["meshes"], launch.params["jaxprs"]
        for index in dict.fromkeys([(0,) * len(mesh.grid), tuple(n - 1 for n in mesh.grid)]):
            refs = [Buffer(v.aval, _matching(known, v.aval)) for v in jaxpr.invars]
            axes, shared = dict(zip(mesh.grid_names, index, strict=True)), {}
            settings = launch.params["compiler_params"] or plgpu.CompilerParams()
            automatic = not settings.unsafe_no_auto_barriers
            groups = [
                Warpgroup(i, axes | {mesh.thread_name: i}, shared, automatic)
                for i in range(mesh.num_threads or 1)
            ]
            _schedule([group.whole(jaxpr, refs) for group in groups])
            traces += [group.trace for group in groups]
    assert traces, "no kernel was launched"
    return traces


def _launches(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "mpmd_map":
            yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _launches(inner)


def _matching(known, aval):
    return next((a for a in known if (a.shape, a.dtype) == (aval.shape, aval.dtype)), None)


def _schedule(running):
    """Each yields whether it has moved on since it last yielded."""
    while running:
        steps = [next(each, None) for each in running]
        if all(step is False for step in steps):
            raise Fault("deadlock: every warpgroup waits at a barrier")
        running = [each for each, step in zip(running, steps, strict=True) if step is not None]


def _window(buffer, transforms):
    """The numbers of the elements that a reference covers, and whether it lies within bounds."""
    first = next((t for t in transforms if hasattr(t, "indices")), None)
    shape = buffer.aval.shape if first is None else first.shape
    elements, inside = np.arange(math.prod(shape)).reshape(shape), True
    for transform in transforms:
        if hasattr(transform, "permutation"):
            elements = elements.transpose(transform.permutation)
        elif hasattr(transform, "indices"):
            index = [_index(each) for each in transform.indices]
            ends = (i.stop if isinstance(i, slice) else i + 1 for i in index)
            inside &= all(end <= size for end, size in zip(ends, elements.shape, strict=True))
            elements = elements[tuple(index)]
    return elements, inside


def _index(each):
    """What was read from memory counts as 0."""
    if isinstance(each, pl.Slice):
        start = int(each.start or 0)
        return slice(start, start + each.size)
    return int(each or 0)


class Warpgroup:
    def __init__(self, number, axes, shared, automatic):
        self.number, self.axes, self.shared, self.automatic = number, axes, shared, automatic
        self.clock, self.waited = collections.Counter(), collections.Counter()
        self.plain, self.trace = [], []
        self.pending = {"wgmma": [], "TMA store": [], "cp.async": []}

    def whole(self, jaxpr, refs):
        yield from self.evaluated(jaxpr, refs)
        if unfinished := [kind for kind, groups in self.pending.items() if groups]:
            raise Fault(f"the block ends with a {unfinished[0]} in flight")

    def evaluated(self, jaxpr, arguments):
        """A value is a scalar, a `Buffer`, or None if it is unknown."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(x):
            return np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else values[x]

        for equation in jaxpr.eqns:
            name, operands = (
                equation.primitive.name.removesuffix("_p"),
                [*map(read, equation.invars)],
            )
            if flow := getattr(self, f"flow_{name}", None):
                results = yield from flow(equation.params, *operands)
            elif effect := getattr(self, f"on_{name}", None):
                results = [effect(equation.params, *operands)]
            else:
                assert not any(isinstance(each, Buffer) for each in operands), name
                results = _scalars(equation, operands)
            values.update(
                zip(
                    equation.outvars, itertools.chain(results, itertools.repeat(None)), strict=False
                )
            )
        return [*map(read, jaxpr.outvars)]

    def flow_jit(self, params, *operands):
        return (yield from self.evaluated(params["jaxpr"], operands))

    def flow_cond(self, params, index, *operands):
        if index is not None:
            return (yield from self.evaluated(params["branches"][int(index)], operands))
        for branch in params["branches"]:
            yield from self.evaluated(branch, operands)
        return []

    def flow_scan(self, params, *operands):
        jaxpr = params["jaxpr"]
        if not jaxpr.effects:
            return []
        fixed = len(operands) - len(jaxpr.outvars)
        carry = operands[fixed:]
        for _ in range(params["length"]):
            carry = yield from self.evaluated(jaxpr, [*operands[:fixed], *carry])
        return carry

    def flow_while(self, params, *operands):
        middle, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[last:]
        while True:
            (more,) = yield from self.evaluated(params["cond_jaxpr"], [*operands[:middle], *carry])
            if more is not None and not more:
                return carry
            carry = yield from self.evaluated(
                params["body_jaxpr"], [*operands[middle:last], *carry]
            )
            if more is None:  # its length is data, so it runs once
                return []

    def flow_run_scoped(self, params, *operands):
        owner = self.shared if params["collective_axes"] else {}
        buffers = [owner.setdefault(v, Buffer(v.aval)) for v in params["jaxpr"].invars]
        return (yield from self.evaluated(params["jaxpr"], [*operands, *buffers]))

    def flow_barrier_wait(self, params, barrier, *leaves):
        key, arrivals, count = self.barrier(barrier, params["transforms_treedef"].unflatten(leaves))
        phase = self.waited[key]
        self.trace.append(("wait", key[1]))
        yield True
        while len(arrivals) < (phase + 1) * count:
            yield False
        if len(arrivals) >= (phase + 2) * count:
            raise Fault("a barrier passed two phases before this wait")
        self.waited[key] += 1
        for clock in arrivals[phase * count : (phase + 1) * count]:
            self.clock |= clock
        return []

    def barrier(self, buffer, transforms):
        index = int(_window(buffer, transforms)[0].flat[0])
        return (buffer, index), buffer.phases[index], buffer.aval.dtype.num_arrivals

    def now(self):
        self.clock[self.number] += 1
        return self.number, self.clock[self.number]

    def has_seen(self, time):
        return time is not None and self.clock[time[0]] >= time[1]

    def meet(self):
        for access in self.plain:
            access.met = access.met or self.now()

    def accessed(self, kind, writes, buffer, transforms):
        elements, inside = _window(buffer, transforms)
        if not inside:
            raise Fault(f"a {kind} leaves {buffer.aval}")
        covered = np.zeros(math.prod(buffer.aval.shape), bool)
        covered[elements] = True
        new = Access(kind, writes, int.from_bytes(np.packbits(covered).tobytes()))
        if not writes and buffer.space == "smem" and not new.elements & buffer.written:
            raise Fault(f"a {kind} reads what nothing wrote in {buffer.aval}")
        for old in buffer.accesses:
            if old.elements & new.elements and (old.writes or writes):
                self.ordered(old, new, buffer)
        buffer.written |= new.elements * writes
        buffer.accesses.append(new)
        return new

    def ordered(self, old, new, buffer):
        pair = f"a {new.kind} follows a {old.kind} of {buffer.aval}"
        if buffer.space == "regs":
            if new.kind != old.kind == "wgmma" and not self.has_seen(old.done):
                raise Fault(f"{pair} that was not waited for")
        elif not self.has_seen(old.done):
            raise Fault(f"{pair} that was not waited for")
        elif old.kind in ("load", "store") and new.kind in ASYNC_PROXY:
            if not self.has_seen(old.fenced):
                raise Fault(f"{pair} with no fence")
        elif old.kind in ("load", "store") and not self.has_seen(old.met):
            raise Fault(f"{pair} with no barrier")

    def plainly(self, kind, buffer, transforms):
        if buffer.space != "gmem":
            access = self.accessed(kind, kind == "store", buffer, transforms)
            access.done = self.now()
            self.plain.append(access)
        elif not _window(buffer, transforms)[1]:
            raise Fault(f"a {kind} leaves {buffer.aval}")

    def finish(self, kind, allowed):
        self.trace.append(("finish", kind, allowed))
        while len(self.pending[kind]) > allowed:
            for access in self.pending[kind].pop(0):
                access.done = self.now()

    def on_axis_index(self, params):
        return np.int32(self.axes[params["axis_name"]])

    def on_get(self, params, buffer, *leaves):
        transforms = params["tree"].unflatten(leaves)
        self.plainly("load", buffer, transforms)
        if buffer.values is not None:
            return buffer.values.flat[_window(buffer, transforms)[0]]
        return None

    on_load = on_get

    def on_swap(self, params, buffer, _, *leaves):
        automatic = self.automatic and buffer.space != "regs"
        if automatic:
            self.meet()
        self.plainly("store", buffer, params["tree"].unflatten(leaves))
        if automatic:
            self.meet()

    def on_inline_mgpu(self, params, *operands):
        """Ours only ever load."""
        count = params["pytree_args"].num_leaves
        transforms = params["pytree_ref_transforms"].unflatten(operands[count:])
        for operand, each in zip(operands, transforms, strict=False):
            if isinstance(operand, Buffer):
                self.plainly("load", operand, each)

    def on_commit_smem(self, _):
        self.trace.append(("fence",))
        self.meet()
        for access in self.plain:
            access.fenced = self.now()
        self.plain = []

    def on_barrier_arrive(self, params, barrier, *leaves):
        key, arrivals, _ = self.barrier(barrier, params["transforms_treedef"].unflatten(leaves))
        self.trace.append(("arrive", key[1]))
        arrivals.append(self.clock.copy())

    def on_copy_gmem_to_smem(self, params, source, target, *leaves):
        barrier, *leaves = leaves if params["has_barrier"] else (None, *leaves)
        trees = (params[f"{name}_transforms_treedef"] for name in ("src", "dst", "barrier"))
        window, place, slot = jax.tree_util.treedef_tuple(trees).unflatten(leaves)
        elements, inside = _window(source, window)
        if not inside and params["oob_mode"] == plgpu.OOBFillMode.PROMISE_IN_BOUNDS:
            raise Fault(f"a copy leaves {source.aval}")
        self.trace.append(("copy in", elements.shape, elements.flat[:1].tolist()))
        if self.automatic:
            self.meet()
        if barrier is None:
            self.pending["cp.async"].append([self.accessed("cp.async", True, target, place)])
            return
        access = self.accessed("TMA load", True, target, place)
        access.done = access, 1  # a clock of its own, which the barrier passes on
        self.barrier(barrier, slot)[1].append(self.clock + collections.Counter([access]))

    def on_copy_smem_to_gmem(self, params, source, _, *leaves):
        tree = params["src_transforms_treedef"]
        self.trace.append(("copy out",))
        access = self.accessed(
            "TMA store", False, source, tree.unflatten(leaves[: tree.num_leaves])
        )
        self.pending["TMA store"].append([access])

    def on_wait_gmem_to_smem(self, params):
        self.finish("cp.async", params["n"])
        self.meet()

    def on_wait_smem_to_gmem(self, params):
        self.finish("TMA store", params["n"])
        self.meet()

    def on_commit_group(self, _):
        """An empty group, which only a pipeline with outputs would wait for."""

    def on_wgmma_ref(self, params, accumulator, a, b, *leaves):
        empty = jax.tree.structure(())
        trees = (params[f"{name}_transforms_tree"] or empty for name in ("acc", "a", "b"))
        transforms = jax.tree_util.treedef_tuple(trees).unflatten(leaves)
        accesses = [
            self.accessed("wgmma", operand is accumulator, operand, each)
            for operand, each in zip((accumulator, a, b), transforms, strict=True)
            if isinstance(operand, Buffer)
        ]
        self.pending["wgmma"].append(accesses)

    def on_wgmma_wait(self, params):
        self.finish("wgmma", params["n"])

    def on_wgmma_accumulator_deref(self, params, accumulator):
        if params["wait_n"] is not None:
            self.finish("wgmma", params["wait_n"])
        self.plainly("load", accumulator, ())


def _scalars(equation, operands):
    known = operands and all(each is not None for each in operands)
    if not known or equation.effects or any(v.aval.shape for v in equation.outvars):
        return []
    if equation.primitive.name in ("layout_cast", "custom_vmap_call"):
        return []
    results = equation.primitive.bind(*operands, **equation.params)
    return [*map(np.asarray, results if equation.primitive.multiple_results else [results])]
