"""Which of a checkpoint's tensors make up each weight, and the `QArray` that they give."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.conventions import CONVENTIONS, bit_streams, bitsandbytes
from numfmt.checkpoints.conventions.tool import Convention, Declared, Tool, with_scheme
from numfmt.checkpoints.layouts.buffers import from_buffers, state_entry
from numfmt.checkpoints.layouts.layout import NESTED_BLOCKS, Layout
from numfmt.checkpoints.layouts.packing import Shape, bytes_of, scatter
from numfmt.formats import IntFormat, TableFormat
from numfmt.formats.registry import E4M3, E8M0
from numfmt.quant import QArray, Scheme, get_scheme, qarray
from numfmt.quant.scheme import block_text

Entries = Mapping[str, Entry]
Parts = Mapping[str, np.ndarray]
_WIDE_SCALES = "F32", "F16", "BF16", "F8_E8M0"
_NEVER_PLAIN = "qweight", "weight_packed", "_weight_qdata"


def stem_of(entry: Entry, entries: Entries) -> str | None:
    """The start that a weight's tensors share, if this one could be its codes."""
    for suffix in (*_NEVER_PLAIN, "weight"):
        stem = entry.name.removesuffix(suffix)
        if stem != entry.name and stem[-1:] in ("", "."):
            narrow = entry.dtype.startswith(("F8", "U8", "I8"))
            has_state = entry.name + bitsandbytes.STATE in entries
            return stem if narrow or has_state or suffix in _NEVER_PLAIN else None
    is_blocks = entry.name.endswith("_blocks") and entry.dtype == "U8"
    return entry.name.removesuffix("_blocks") if is_blocks else None


def weight_name(stem: str, codes: str) -> str:
    return stem if codes == stem + "_blocks" else stem + "weight"


def recognised(
    codes: Entry, stem: str, entries: Entries, tool: Tool | None, said: Declared
) -> tuple[Convention, dict[str, str]] | None:
    """The convention, and its tensors by role. None if the codes are just an array of bytes."""
    fitting = [
        each
        for each in (tool.conventions if tool else CONVENTIONS)
        if (each.variant == said.variant if tool else each.self_evident)
        and said.bits in (None, each.bits)
        and stem + each.parts["codes"] == codes.name
        and (each.flat or each.dtype == codes.dtype)
    ]
    faults = []
    for convention in fitting:
        parts = {role: stem + suffix for role, suffix in convention.parts.items()}
        wanted = {*parts} - {*convention.optional} | {*said.needs}
        if wanted <= parts.keys():
            fault = _fault(convention, {role: parts[role] for role in wanted}, entries)
            if fault is None:
                return convention, {role: name for role, name in parts.items() if name in entries}
            faults.append((sum(name not in entries for name in parts.values()), fault))
    if tool and faults:
        raise ValueError(min(faults)[1])
    if tool:
        stated = [tool.name, said.variant, said.bits and f"with {said.bits} bits"]
        raise ValueError(
            f"{codes.name} is {codes.dtype}, which is no known convention of "
            + " ".join(filter(None, stated))  # type: ignore[arg-type]
            + f"; see {tool.chosen_by} in its config"
        )
    if codes.name.endswith(_NEVER_PLAIN):
        raise ValueError(
            "it is packed, and no quantization_config says how; nfmt layout can find that out"
        )
    return None


def _fault(convention: Convention, wanted: Mapping[str, str], entries: Entries) -> str | None:
    if missing := sorted(name for name in wanted.values() if name not in entries):
        return f"it lacks the tensor {missing[0]}, which {convention.name} needs"
    layout, scale = convention.layout, entries[wanted["scale"]]
    narrow = {E4M3: ["F8_E4M3"], E8M0: ["F8_E8M0", "U8"]}.get(layout.scale_format)
    allowed = ["U8"] if layout.nested else narrow or _WIDE_SCALES
    if scale.dtype not in allowed:
        return f"{scale.name} is {scale.dtype}, and {convention.name} has {' or '.join(allowed)}"
    return None


def orphan(names: Sequence[str], tool: Tool) -> str | None:
    """A scale whose codes are missing or dense, among the tensors that no weight took."""
    suffixes = {each.parts["scale"] for each in tool.conventions}
    ends = tuple(s if s.startswith("_") else "." + s for s in suffixes)
    return next((name for name in names if name.endswith(ends)), None)


def built(convention: Convention, said: Declared, parts: Parts) -> QArray:
    parts, layout = _without_placeholders(convention, said, parts), convention.layout
    fields: dict[str, Any] = {"block": said.block or layout.scheme.block}
    if layout.scale_format.bits > 8 and not layout.nested:
        fields["scale_format"] = parts["scale"].dtype
    if "zero_point" not in parts:
        fields["symmetric"] = True
    if layout.scheme.two_level:
        parts["tensor_scale"] = np.asarray(parts.get("tensor_scale", 1), np.float32)
    if convention.flat:
        return _flat(layout, fields, parts)
    if (element := convention.streamed) is not None:
        name = element.name if isinstance(element, IntFormat) else f"mxfp{element.bits}"
        scheme = get_scheme(layout.scheme, element=element, name=name, **fields)
        return bit_streams.from_parts(scheme, parts)
    if convention.parts["codes"] == "_blocks":
        parts["codes"] = parts["codes"].reshape(*parts["codes"].shape[:-2], -1)
    if parts["codes"].ndim < 2:
        raise ValueError(f"its codes have shape {parts['codes'].shape}, which is no matrix")
    *stack, height, width = parts["codes"].shape
    shape = layout.codes.matrix_shape((height, width), layout.bits)
    if "shape" in parts:
        *_, rows, columns = parts.pop("shape").tolist()
        shape = rows, columns
    layout = _with(layout, fields)
    if not layout.scheme.symmetric and parts["zero_point"].itemsize < layout.zero_points.word_bytes:
        parts["zero_point"] = _packed_zero_points(layout, parts["zero_point"])
    for role, (_, wanted) in layout.buffer_types(shape).items():
        if role != "tensor_scale" and _squeezed(parts[role].shape) != _squeezed((*stack, *wanted)):
            raise ValueError(
                f"its {convention.parts[role]} has shape {parts[role].shape}, but a {shape[0]}x"
                f"{shape[1]} weight with a scale per {block_text(layout.scheme.block)}, as the "
                f"config has it, needs {(*stack, *wanted)}"
            )
    q = stacked(lambda each: from_buffers(layout, each, shape), parts, tuple(stack))
    return convention.converted(q)


def _without_placeholders(convention: Convention, said: Declared, parts: Parts) -> dict[str, Any]:
    """Older compressed-tensors files keep the tensors that a scheme never filled in."""
    unset = {"zero_point": 0, "groups": -1} if convention.tool == "compressed-tensors" else {}
    return {
        role: part
        for role, part in parts.items()
        if role not in unset or role in said.needs or (part != unset[role]).any()
    }


def _packed_zero_points(layout: Layout, signed: np.ndarray) -> np.ndarray:
    """They also give each zero point a byte."""
    shape = len(signed), signed.size // len(signed)
    words = layout.zero_points.buffer_shape(shape, layout.bits)
    fields = np.zeros(math.prod(words) * 32 // layout.bits, np.uint8)
    unsigned = signed.reshape(shape).astype(np.int16) + 2 ** (layout.bits - 1)
    scatter(fields, layout.zero_points.places(shape, layout.bits), unsigned)
    return bytes_of(fields, layout.bits).view("<i4").reshape(words)


def _with(layout: Layout, fields: Mapping[str, Any]) -> Layout:
    layout = with_scheme(layout, **fields)
    scheme = layout.scheme
    if scheme.element != E4M3 or scheme.block == 32:
        return layout
    tiled = "fp8-block" if isinstance(scheme.block, tuple) else "fp8"
    return with_scheme(layout, name="fp8-tensor" if scheme.block == "tensor" else tiled)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def stacked(read: Callable[[Parts], QArray], parts: Parts, stack: tuple[int, ...]) -> QArray:
    """Experts are read one by one, since each is a matrix with its own scales."""
    if not stack:
        return read(parts)
    count = math.prod(stack)
    rows = {
        role: array.reshape(count, -1) if array.size > 1 else [array] * count
        for role, array in parts.items()
    }
    each = [read({role: split[index] for role, split in rows.items()}) for index in range(count)]
    return jax.tree.map(lambda *all: jnp.stack(all).reshape(*stack, *all[0].shape), *each)


def _flat(layout: Layout, fields: dict[str, Any], parts: dict[str, np.ndarray]) -> QArray:
    """bitsandbytes runs its blocks over the flattened matrix, and ships its table and shape."""
    state = parts["state"] if layout.nested else parts.pop("state")
    shape: Shape = tuple(state_entry(state, "shape"))
    block, table = state_entry(state, "blocksize"), TableFormat(parts.pop("table").tolist())
    element = layout.scheme.element if table == layout.scheme.element else table
    layout = _with(layout, fields | {"block": block, "element": element})
    if shape[-1] % block == 0 and len(shape) == 2:
        q = from_buffers(layout, parts, shape)
        return _with_nested_scales(q, parts) if layout.nested else q
    # Blocks cross rows. Shorter ones that do not, with repeated scales, give the same values.
    q, short = from_buffers(layout, parts, (1, math.prod(shape))), math.gcd(shape[-1], block)
    scale = np.asarray(q.scale).repeat(block // short)[: q.size // short].reshape(*shape[:-1], -1)
    return QArray.from_codes(q.codes.reshape(shape), scale, get_scheme(q.scheme, block=short))


def _with_nested_scales(q: QArray, parts: Parts) -> QArray:
    """Runs of scales cross rows too. Where cutting them would cost bytes, scales stay float32."""
    (rows, blocks), table = q._scale.shape, parts["scale_table"].ravel()
    run = math.gcd(blocks, NESTED_BLOCKS)
    if run < 4 or not (np.diff(table) > 0).all() or len(table) != 256:
        return q
    inner = Scheme(TableFormat(tuple(table.tolist()), name="dynamic8"), block=run, offsets=True)
    factors: Any = parts["scale_scale"].ravel().repeat(NESTED_BLOCKS // run)[: rows * blocks // run]
    factors = jnp.asarray(factors, jnp.float32).reshape(rows, -1)
    scale = qarray.assemble(
        jnp.asarray(parts["scale"]).reshape(rows, blocks), factors, None, None, inner, (-1,)
    )
    offset = jnp.full_like(factors, -state_entry(parts["state"], "nested_offset"))
    scheme = get_scheme(q.scheme, nested=inner)
    return dataclasses.replace(q, _scale=dataclasses.replace(scale, _offset=offset), scheme=scheme)
