"""compressed-tensors' transforms. Of those that run with the model, we have Hadamards of inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from numfmt.checkpoints.conventions import roles
from numfmt.checkpoints.conventions.tool import Json, matches, refuse, refuse_unknown, setting
from numfmt.formats.hadamard import sylvester

KEY = "transform_config"
_FOLDED = "weight_input", "weight_output"


def online(config: Json | None) -> Iterator[tuple[str, Json, Json]]:
    """The name, scheme and arguments of each. Any that cannot be honoured is refused."""
    stated = (config or {}).get(KEY) or {}
    try:
        refuse_unknown(stated, "config_groups")
        for name, scheme in (stated.get("config_groups") or {}).items():
            for arguments in scheme.get("apply") or ():
                if setting(arguments, "location", "input", *_FOLDED) not in _FOLDED:
                    setting(scheme, "type", "hadamard")
                    refuse(scheme, "randomize", "requires_grad")
                    refuse_unknown(scheme, "type apply head_dim precision")
                    # Sylvester's matrix is its own inverse.
                    refuse_unknown(arguments, "targets location inverse ignore")
                    yield name, scheme, arguments
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"in {KEY}, {error}") from error


def of_module(config: Json | None, module: str) -> tuple[str, int | None] | None:
    """Where its matrix may be stored, and its block; None for the whole width."""
    kind = "Embedding" if roles.role_of(module) == roles.EMBEDDING else "Linear"

    def names(targets: Any) -> bool:
        return any(
            matches(each.removeprefix("re:"), module, KEY)
            if each.startswith("re:")
            else each in (module, kind)
            for each in ([targets] if isinstance(targets, str) else targets or ())
        )

    found = [
        (f"{module}.{name}_input.weight", scheme.get("head_dim"))
        for name, scheme, arguments in online(config)
        if names(arguments["targets"]) and not names(arguments.get("ignore"))
    ]
    if len(found) > 1:
        raise ValueError(f"{KEY} rotates its inputs twice, which is not supported")
    return next(iter(found), None)


def check_matrix(matrix: np.ndarray, block: int) -> None:
    if not np.array_equal(matrix, np.sign(sylvester(block))):
        raise ValueError(f"its stored transform is not Sylvester's matrix of size {block}")


def stored_matrix(module: str, block: int) -> dict[str, np.ndarray]:
    """Their files hold one for all the layers that share it."""
    return {f"{module}.hadamard{block}_input.weight": np.sign(sylvester(block))}


def config_for(rotations: Mapping[str, int]) -> dict[str, Any]:
    def scheme(block: int) -> dict[str, Any]:
        targets = [module for module, each in rotations.items() if each == block]
        steps = [
            {"targets": targets, "location": location, "inverse": inverse, "ignore": []}
            for location, inverse in (("input", False), ("weight_input", True))
        ]
        return {"type": "hadamard", "apply": steps, "randomize": False, "head_dim": block}

    groups = {f"hadamard{block}": scheme(block) for block in sorted({*rotations.values()})}
    return {KEY: {"config_groups": groups}} if groups else {}
