"""Each tool's way of storing a weight, as a row in a table."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from numfmt.checkpoints.layout import Layout, Placement
from numfmt.checkpoints.packing import Packing
from numfmt.quant import get_scheme

COMPRESSED_TENSORS = "compressed-tensors"


class Convention(NamedTuple):
    """A weight named `stem + "weight"` is stored as the tensors `stem + suffix`.

    Attributes:
      tool: the config's `quant_method`.
      variant: what else the config or metadata must say, if the tensors alone do not tell.
      layout: its block, and the type of a scale of 16 or 32 bits, are the file's to choose.
      dtype: of the codes.
      parts: each role's suffix. The codes come first.
      optional: the roles that may be absent.
      self_evident: whether the names and types prove the convention, with no config.
      flat: whether the codes' buffer does not show the matrix's shape.
    """

    tool: str
    variant: str | None
    layout: Layout
    dtype: str
    parts: Mapping[str, str]
    optional: tuple[str, ...] = ()
    self_evident: bool = False
    flat: bool = False

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.tool, self.variant]))


def _layout(scheme: str, *packing: Packing, **fields: Any) -> Layout:
    of_scheme = {key: fields.pop(key) for key in _SCHEME_FIELDS if key in fields}
    return Layout(get_scheme(scheme, **of_scheme), *packing, **fields)


_SCHEME_FIELDS = "element", "block", "scale_format", "symmetric", "two_level"
_WORDS = Packing("words")
_DOWN_COLUMNS = Packing("words", along="outputs")
_ACROSS_OUTPUTS = dataclasses.replace(_DOWN_COLUMNS, transposed=True)
_INTERLEAVED = dataclasses.replace(_ACROSS_OUTPUTS, kind="interleaved")

_PLAIN = {"codes": "weight", "scale": "weight_scale"}
_PACKED = {"codes": "weight_packed", "scale": "weight_scale"}
_EXTRAS = {"zero_point": "weight_zero_point", "groups": "weight_g_idx"}
_GPTQ = {"codes": "qweight", "scale": "scales", "zero_point": "qzeros"}
_TORCHAO = {"codes": "_weight_qdata", "scale": "_weight_scale"}
_SWIZZLES: dict[str, Placement] = {"": "separate", " swizzled": "swizzled"}
_BNB = {"codes": "weight", "scale": "weight.absmax", "table": "weight.quant_map"}
_BNB |= {"state": "weight.quant_state.bitsandbytes__nf4"}
_NESTED = {"scale_table": "weight.nested_quant_map", "scale_scale": "weight.nested_absmax"}

# Where several rows fit a weight's tensors, the first wins.
CONVENTIONS = [
    Convention(
        "modelopt",
        None,
        _layout("nvfp4"),
        "U8",
        _PLAIN | {"tensor_scale": "weight_scale_2"},
        self_evident=True,
    ),
    Convention("modelopt", None, _layout("fp8-tensor"), "F8_E4M3", _PLAIN),
    Convention(
        COMPRESSED_TENSORS,
        "nvfp4-pack-quantized",
        _layout("nvfp4", divides=True),
        "U8",
        _PACKED | {"tensor_scale": "weight_global_scale"},
        self_evident=True,
    ),
    Convention(
        COMPRESSED_TENSORS,
        "mxfp4-pack-quantized",
        _layout("mxfp4"),
        "U8",
        _PACKED,
        self_evident=True,
    ),
    *(
        Convention(
            COMPRESSED_TENSORS,
            "pack-quantized",
            _layout(name, _WORDS, element=f"u{name}", symmetric=False, zero_points=_DOWN_COLUMNS),
            "I32",
            _PACKED | _EXTRAS | {"shape": "weight_shape"},
            (*_EXTRAS, "shape"),
        )
        for name in ("int4", "int8")
    ),
    Convention(
        COMPRESSED_TENSORS,
        "int-quantized",
        _layout("int8", symmetric=False),
        "I8",
        _PLAIN | _EXTRAS,
        (*_EXTRAS,),
    ),
    Convention(COMPRESSED_TENSORS, "float-quantized", _layout("fp8"), "F8_E4M3", _PLAIN),
    Convention(COMPRESSED_TENSORS, "mxfp8-quantized", _layout("mxfp8"), "F8_E4M3", _PLAIN),
    *(
        Convention("fp8", None, layout, "F8_E4M3", _PLAIN | {"scale": scale}, self_evident=evident)
        for layout, scale, evident in [
            (_layout("fp8-block"), "weight_scale_inv", True),
            (_layout("fp8-tensor"), "weight_scale", False),
        ]
    ),
    Convention(
        "mxfp4",
        None,
        _layout("mxfp4"),
        "U8",
        {"codes": "_blocks", "scale": "_scales"},
        self_evident=True,
    ),
    *(
        Convention(
            "gptq",
            version,
            _layout(
                name,
                Packing("words", transposed=True),
                element=f"u{name}",
                symmetric=False,
                scales="transposed",
                zero_points=_ACROSS_OUTPUTS,
                zero_offset=offset,
            ),
            "I32",
            _GPTQ | {"groups": "g_idx"},
            ("groups",),
        )
        for version, offset in (("v1", 1), ("v2", 0))
        for name in ("int4", "int8")
    ),
    Convention(
        "awq",
        "gemm",
        _layout("int4", _INTERLEAVED, scales="transposed", zero_points=_INTERLEAVED),
        "I32",
        _GPTQ,
    ),
    *(
        each._replace(
            variant=f"{each.variant}{suffix}",
            layout=dataclasses.replace(each.layout, scales=scales),
        )
        for suffix, scales in _SWIZZLES.items()
        for each in [
            Convention(
                "torchao",
                "NVFP4Tensor",
                _layout("nvfp4"),
                "U8",
                _TORCHAO | {"tensor_scale": "_weight_per_tensor_scale"},
                ("tensor_scale",),
            ),
            Convention("torchao", "float4_e2m1fn_x2", _layout("mxfp4"), "U8", _TORCHAO),
            Convention("torchao", "float8_e4m3fn", _layout("mxfp8"), "F8_E4M3", _TORCHAO),
            Convention(
                "torchao", "float8_e5m2", _layout("mxfp8", element="e5m2"), "F8_E5M2", _TORCHAO
            ),
        ]
    ),
    *(
        Convention(
            "bitsandbytes",
            None,
            _layout("nf4", Packing(high_first=True), nested=nested),
            "U8",
            _BNB | (_NESTED if nested else {}),
            self_evident=True,
            flat=True,
        )
        for nested in (True, False)
    ),
]

# The suffixes of a static activation scale, and whether each divides.
INPUT_SCALES = {
    "input_scale": False,
    "activation_scale": False,
    "_weight_act_per_tensor_scale": False,
    "input_global_scale": True,
}

# By GGML type. Each is one buffer, with the scales inside.
_HALVES = Packing("halves")
GGUF_LAYOUTS = {
    "Q4_0": _layout(
        "int4", _HALVES, block=32, scale_format="fp16", symmetric=True, scales="before"
    ),
    "Q8_0": _layout("int8", block=32, scale_format="fp16", scales="before"),
    "MXFP4": _layout("mxfp4", _HALVES, scales="before", finite_scales=True),
    "NVFP4": _layout(
        "nvfp4", Packing("halves", span=16), scales="before", together=4, finite_scales=True
    ),
}
