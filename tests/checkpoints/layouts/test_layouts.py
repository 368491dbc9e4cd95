import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numfmt as nf
from numfmt.checkpoints import Layout, Packing, from_buffers, to_buffers
from numfmt.checkpoints.conventions import CONVENTIONS
from numfmt.checkpoints.reading import Checkpoint
from tests.checkpoints.files import VECTORS, vector
from tests.support import normal, relative_error

REAL = [name for name in VECTORS if not name.startswith(("edge", "zero"))]
KNOWN = normal(40, 256) * np.exp(normal(40, 1, seed=1) / 2) / 50
SCHEMES = [
    nf.get_scheme("nvfp4"),
    nf.get_scheme("mxfp4"),
    nf.get_scheme("nf4"),
    nf.get_scheme("mxfp8"),
    nf.get_scheme("int4", block=64, scale_format="fp16"),
    nf.get_scheme("int4", block=32, element="int4", symmetric=True),
    nf.get_scheme("int8", block=32, scale_format="bf16"),
]


def nameless(buffers):
    return {f"b{i}": np.asarray(each).tobytes() for i, each in enumerate(buffers.values())}


def packings(kinds, **fixed):
    axes = st.sampled_from(["inputs", "outputs"])
    fields = {"high_first": st.booleans(), "along": axes, "transposed": st.booleans()} | fixed
    return st.builds(Packing, st.sampled_from(kinds), **fields)


@st.composite
def layouts(draw):
    scheme = draw(st.sampled_from(SCHEMES))
    scales = draw(st.sampled_from(["separate", "transposed", "swizzled", "before", "after"]))
    inline, narrow = scales in ("before", "after"), scheme.element.bits == 4
    kinds = ["bytes", "words", *["interleaved"] * narrow]
    fixed = {"along": st.just("inputs"), "transposed": st.just(False)} if inline else {}
    halves = packings(
        ["halves"], **fixed | {"along": st.just("inputs")}, span=st.just(scheme.block)
    )
    return Layout(
        scheme,
        draw(packings(kinds, **fixed) | (halves if narrow else st.nothing())),
        scales=scales,
        together=draw(st.sampled_from([1, 4])) if inline else 1,
        zero_points=draw(packings(kinds)),
        zero_offset=draw(st.integers(0, 1)),
        divides=draw(st.booleans()),
        axis=draw(st.sampled_from([-1, -2])),
    )


@given(layouts())
@settings(max_examples=20)
def test_a_random_layout_is_found(layout):
    known, q = KNOWN, nf.quantize(KNOWN, layout.scheme)
    known, q = (known, q) if layout.axis == -1 else (known.T, q.T)
    found = nf.infer_layout(nameless(to_buffers(layout, q)), known)
    assert found.certain and found.correlation > 0.99 and found.gap > 0.02, found
    np.testing.assert_allclose(nf.dequantize(found.tensor), nf.dequantize(q), rtol=3e-7)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.sampled(8)
def test_a_peers_layout_is_found_without_names_or_types(name):
    _, file = vector(name)
    source, expected = file.pop("source"), file.pop("expected")
    found = nf.infer_layout(nameless(file), source)
    assert found.certain, found
    np.testing.assert_allclose(nf.dequantize(found.tensor), expected, rtol=2**-8)


@pytest.mark.parametrize("name", [name for name in REAL if "nested" not in name])
@pytest.mark.sampled(8)
def test_a_found_layout_writes_the_peers_bytes(name):
    path, file = vector(name)
    source, _ = file.pop("source"), file.pop("expected")
    found = nf.infer_layout(file, source)
    (assembly,) = Checkpoint(path).assemblies.values()
    assert {*found.buffers.values()} <= {*assembly.parts.values()}
    for role, buffer in to_buffers(found.layout, found.tensor).items():
        assert buffer.tobytes() == file[found.buffers[role]].tobytes(), role


def test_a_found_layout_reads_another_tensor():
    layout = Layout("nvfp4", Packing(high_first=True), scales="swizzled")
    found = nf.infer_layout(to_buffers(layout, nf.quantize(KNOWN, "nvfp4")), KNOWN)
    assert found.layout == layout
    other = nf.quantize(normal(130, 80), "nvfp4")
    read = from_buffers(found.layout, to_buffers(layout, other), other.shape)
    np.testing.assert_array_equal(nf.dequantize(read), nf.dequantize(other))


@pytest.mark.parametrize(
    ("change", "known", "doubt"),
    [
        (lambda b: b, normal(40, 256, seed=9), "no candidate matches"),
        (lambda b: b, 0 * KNOWN, "no candidate matches"),
        (lambda b: b, 2 * KNOWN, "factor of 0.5|factor of 0.49"),
        (lambda b: b, KNOWN + KNOWN.std() / 3, "rounding explains only"),
        (lambda b: b | {"tensor_scale": b"????"}, KNOWN, "a scale may be missing"),
        (lambda b: b | {"rival": b["tensor_scale"] * np.float32(1.01)}, KNOWN, "about as well"),
    ],
)
def test_doubt_is_stated(change, known, doubt):
    buffers = to_buffers(Layout("nvfp4"), nf.quantize(KNOWN, "nvfp4"))
    found = nf.infer_layout(change(buffers), known)
    assert not found.certain and any(each in found.doubt for each in doubt.split("|"))


def test_what_cannot_be_searched_is_refused():
    with pytest.raises(ValueError, match="40x256 matrix; in bytes, a has 7"):
        nf.infer_layout({"a": bytes(7)}, KNOWN)
    with pytest.raises(ValueError, match="at most 16"):
        nf.infer_layout(dict.fromkeys(map(str, range(17)), b""), KNOWN)
    with pytest.raises(ValueError, match="one matrix"):
        nf.infer_layout({"a": bytes(7)}, KNOWN[0])


def test_a_zero_point_of_0_survives_or_is_refused():
    scheme = nf.get_scheme("int4", block=16)
    codes, zero = np.arange(16)[None], np.zeros((1, 1), int)
    q = nf.QArray.from_codes(codes, np.ones((1, 1), np.float16), scheme, zero_point=zero)
    for convention in (c for c in CONVENTIONS if c.dtype == "I32" and c.layout.bits == 4):
        layout = dataclasses.replace(convention.layout, scheme=q.scheme)
        if convention.name == "gptq v1":
            with pytest.raises(ValueError, match="cannot hold a zero point of 0"):
                to_buffers(layout, q)
            continue
        read = from_buffers(layout, to_buffers(layout, q), q.shape)
        assert relative_error(nf.dequantize(read), codes) == 0
