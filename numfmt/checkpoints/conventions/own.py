"""The config of a model in numfmt's own files, whose metadata describes each weight."""

from typing import Any

from numfmt.checkpoints import native
from numfmt.checkpoints.conventions.tool import Declared, Json, Module, Tool
from numfmt.quant import Scheme


def config_for(activations: Scheme | None, static: bool) -> dict[str, Any]:
    described = activations and native.scheme_to_json(activations)
    return {"quant_method": native.TOOL, "activations": described, "static": static}


def _declared(config: Json, _: Module) -> Declared:
    inputs = config.get("activations")
    return Declared(
        activations=inputs and native.scheme_from_json(inputs), static=bool(config.get("static"))
    )


TOOL = Tool(native.TOOL, [], _declared, "activations static")
