"""Recipes by short name, or spelled as in Python, for the command line."""

import ast
from typing import Any

from numfmt import emulation, formats, quant, training

NAMED: dict[str, training.Recipe] = {
    "delayed": training.DelayedScaling(),
    "current": training.CurrentScaling(),
    "row": training.CurrentScaling("row"),
    "block": training.BlockScaling(),
    "mxfp8": training.MXFP8Scaling(),
    "int8": training.INT8Scaling(),
    "nvfp4": training.NVFP4Scaling(),
    "mxfp4": training.MXFP4Scaling(),
}
_CALLABLES: tuple[Any, ...] = (
    *(type(recipe) for recipe in NAMED.values()),
    training.FakeQuantization,
    training.Recipe,
    training.Cast,
    training.Delayed,
    training.FourOverSix,
    training.Hadamard,
    emulation.Accumulator,
    quant.Scheme,
    quant.get_scheme,
    formats.FixedFormat,
    formats.FloatFormat,
    formats.IntFormat,
    formats.PositFormat,
    formats.TableFormat,
)
_CONSTRUCTORS = {each.__name__: each for each in _CALLABLES}


def parsed(text: str) -> training.Recipe:
    """Look up a name, or read a call such as `DelayedScaling(backward=None)`. No code is run."""
    if text.lower() in NAMED:
        return NAMED[text.lower()]
    if "(" not in text:
        raise ValueError(
            f"unknown recipe {text!r}; use one of {', '.join(NAMED)}, "
            "or spell one out, as in 'DelayedScaling(backward=None)'"
        )
    try:
        recipe = _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the recipe {text!r}: {error}") from None
    if not isinstance(recipe, training.Recipe):
        raise ValueError(f"{text!r} is a {type(recipe).__name__}, and not a recipe")
    return recipe


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Dict):
        return {_value(k): _value(v) for k, v in zip(node.keys, node.values, strict=True) if k}
    if isinstance(node, ast.Name):
        return node.id  # so that `weights=fp8` needs no quotes within the shell's
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    name = ast.unparse(node.func).rpartition(".")[2]
    if name not in _CONSTRUCTORS:
        raise ValueError(f"{name} is none of {', '.join(_CONSTRUCTORS)}")
    options = {str(each.arg): _value(each.value) for each in node.keywords}
    return _CONSTRUCTORS[name](*map(_value, node.args), **options)
