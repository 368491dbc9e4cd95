"""`quant_method: "mxfp4"`: the experts of gpt-oss."""

from numfmt.checkpoints.conventions.tool import Convention, Declared, Tool, layout_of

_PARTS = {"codes": "_blocks", "scale": "_scales"}

TOOL = Tool(
    "mxfp4",
    [Convention("mxfp4", None, layout_of("mxfp4"), "U8", _PARTS, self_evident=True)],
    lambda *_: Declared(),
    "modules_to_not_convert dequantize",
)
