"""What transformers and vLLM do with each folder that we write.

This is the one place that knows. The choice of a convention, the written config and the closing
report all follow from it. `make interop` checks the rules for transformers by running it. Those
for vLLM follow the code by which it picks a scheme, for NVIDIA's GPUs.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from numfmt.checkpoints.conventions import own, roles
from numfmt.checkpoints.conventions.compressed_tensors_writing import (
    PACKED_INTEGERS,
    PLAIN_INTEGERS,
    variant_for,
)
from numfmt.formats import IntFormat
from numfmt.formats.registry import E4M3, E8M0
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import block_text

TRANSFORMERS, VLLM = "transformers", "vLLM"
VERSIONS = {TRANSFORMERS: "5.27", VLLM: "0.36"}
# The model types in the matrix of `make interop`.
CHECKED_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "gpt2", "gpt_neox", "phi3", "opt", "olmo2"),
    *("gemma2", "gemma3_text", "gemma3", "llava", "hrm_text"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "phimoe", "olmoe", "gpt_oss"),
)
# Among transformers' language models, these have matrices that it cannot load quantized.
_UNLOADABLE_TYPES = {
    "zamba": "it would lose the scales of the layers that blocks share",
    "zamba2": "it would lose the scales of the layers that blocks share",
    "ibert": "it decodes only torch's Linear layers, and these are of another class",
    "ergo": "it decodes only torch's Linear layers, and one matrix here is a norm's",
}
# For these, it splits, joins or reorders the rows of some weights as it loads them.
_REARRANGED_TYPES = (
    *("gte", "hrm_text", "jina_embeddings_v3", "nomic_bert", "lara_mini", "mistral_large4"),
    *("inkling_mm_model", "minimax_m3_vl", "molmo2", "molmo3"),
    *("nemo_speechlm", "qianfan_ocr", "step3p7", "unlimited_ocr"),
)


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a folder holds, as far as a loader's answer depends on it. Names are modules' paths.

    Attributes:
      tool: the folder's convention.
      schemes: the scheme of each quantized weight.
      dense: the modules whose matrices are not quantized.
      rotated: the modules that rotate their inputs as they run.
      biased: the modules that have a bias.
      activations: the scheme of the quantized layers' inputs.
      static: whether those inputs have calibrated scales.
      model_type: the config's, if it has one.
    """

    tool: str
    schemes: Mapping[str, Scheme]
    dense: Collection[str] = ()
    rotated: Collection[str] = ()
    biased: Collection[str] = ()
    activations: Scheme | None = None
    static: bool = False
    model_type: str | None = None


class Answer(NamedTuple):
    """What a loader does. `remark` gives the cause of a failure, or a condition of success.

    We never leave a folder that a loader "misreads": we make that loader raise instead.
    """

    outcome: Literal["loads", "raises", "misreads"]
    remark: str | None = None


_LOADS = Answer("loads")
_WORST_FIRST = "raises", "misreads", "loads"


def answers(contents: Contents) -> dict[str, Answer]:
    """Gives each loader's answer to the folder, by the loader's name."""
    if contents.tool == own.NAME:
        return dict.fromkeys(VERSIONS, Answer("raises", "it is in numfmt's own convention"))
    if contents.model_type is None:
        return dict.fromkeys(VERSIONS, Answer("raises", "its config has no model_type"))
    return {TRANSFORMERS: _transformers(contents), VLLM: _vllm(contents)}


def _transformers(contents: Contents) -> Answer:
    if cause := _misread_layers(contents) or _misread_experts(contents):
        return Answer("misreads", cause)
    conditions = []
    if any(each.scale_format in (E4M3, E8M0) for each in contents.schemes.values()):
        conditions.append("it runs these weights only with dtype=bfloat16")
    if contents.model_type not in CHECKED_TYPES:
        conditions.append(f"this is checked for other model types, not for {contents.model_type}")
    return Answer("loads", "; ".join(conditions) or None)


def _misread_layers(contents: Contents) -> str | None:
    if contents.rotated:
        return "it would ignore the rotations"
    if contents.model_type in _REARRANGED_TYPES:
        by_row = (_is_by_row(each, contents.activations) for each in contents.schemes.values())
        if contents.static or not all(by_row):
            return "it rearranges this model's weights, and would lose their scales or shapes"
    return _UNLOADABLE_TYPES.get(contents.model_type or "")


def _is_by_row(scheme: Scheme, activations: Scheme | None) -> bool:
    """Says whether every stored tensor of such a weight has one row for each of the weight's."""
    if variant_for(scheme, activations) == PACKED_INTEGERS or scheme.two_level:
        return False
    return scheme.block == "channel" or isinstance(scheme.block, int)


def _misread_experts(contents: Contents) -> str | None:
    """transformers decodes experts as it loads them, into one stack that is no quantized layer."""
    schemes = {scheme for module, scheme in contents.schemes.items() if roles.is_expert(module)}
    if any(map(roles.is_expert, contents.dense)):
        return "it would drop the experts that are left alone"
    if len(schemes) > 1:
        return "it would read all experts by one scheme, and these have several"
    for scheme in schemes:
        if scheme.two_level:
            return "it would drop the experts' tensor scales"
        if scheme.element == E4M3 and scheme.block not in ("channel", "tensor"):
            return "it cannot apply block scales to experts in FP8"
        if variant_for(scheme, contents.activations) == PLAIN_INTEGERS:
            return "it would drop INT8 experts that are not packed"
        if contents.activations is not None:
            return "it would not round the experts' inputs"
    return None


def _vllm(contents: Contents) -> Answer:
    if any(module in contents.biased for module in contents.rotated):
        return Answer("raises", "it cannot rotate the inputs of a layer that has a bias")
    by_block = collections.defaultdict(set)
    for module in filter(roles.is_expert, [*contents.schemes, *contents.dense]):
        by_block[module.partition(".experts.")[0]].add(contents.schemes.get(module))
    if any(len(schemes) > 1 for schemes in by_block.values()):
        return Answer("raises", "it needs one scheme for all the layers of a block's experts")
    kinds = dict.fromkeys((s, roles.is_expert(module)) for module, s in contents.schemes.items())
    return _worst(
        vllm_layer(scheme, contents.activations, contents.static, is_expert)
        for scheme, is_expert in kinds
    )


def _worst(found: Iterable[Answer]) -> Answer:
    return min(found, key=lambda each: (_WORST_FIRST.index(each.outcome), each.remark is None))


def vllm_layer(weights: Scheme, inputs: Scheme | None, static: bool, is_expert: bool) -> Answer:
    """Gives vLLM's answer to one layer of a compressed-tensors folder."""
    if isinstance(weights.element, IntFormat):
        answer = _vllm_integers(weights, inputs, static, is_expert)
    elif weights.two_level:
        answer = _LOADS if inputs in (None, get_scheme("nvfp4")) else None
    elif weights.scale_format == E8M0:
        answer = _vllm_mx(weights, inputs, static, is_expert)
    else:
        answer = _vllm_fp8(weights, inputs, static, is_expert)
    if answer is not None:
        return answer
    layers = "experts" if is_expert else "weights"
    rounded = "no rounded" if inputs is None else "static " * static + inputs.name
    return Answer(
        "raises",
        f"it has no kernel for {weights.name} {layers} with a scale per "
        f"{block_text(weights.block)} and {rounded} activations",
    )


def _vllm_integers(
    weights: Scheme, inputs: Scheme | None, static: bool, is_expert: bool
) -> Answer | None:
    if inputs is not None and variant_for(weights, inputs) != PACKED_INTEGERS:
        by_token = inputs.block == "channel"
        has_kernel = (by_token and weights.block == "channel") if is_expert else by_token or static
        return _LOADS if has_kernel else None
    if weights.block != "channel" and not isinstance(weights.block, int):
        return None
    bits = weights.element.bits
    if inputs is None:
        is_usual = bits in (4, 8) and weights.block in ("channel", 32, 64, 128)
        return _LOADS if is_usual else Answer("loads", "only its Humming kernels take this scheme")
    if static or not inputs.symmetric or inputs.block == "tensor":
        return None
    if isinstance(inputs.element, IntFormat):
        return None if is_expert else _LOADS
    is_w4a8 = (bits, weights.block, inputs.element, inputs.block) == (4, 128, E4M3, "channel")
    if is_w4a8 and weights.symmetric:
        return Answer("loads", "only its Hopper kernels take this scheme")
    return None


def _vllm_mx(
    weights: Scheme, inputs: Scheme | None, static: bool, is_expert: bool
) -> Answer | None:
    bits = weights.element.bits
    if bits == 6:
        return _LOADS if inputs in (None, get_scheme("mxfp8")) else None
    if inputs is None and not (is_expert and bits == 4):
        return Answer("loads", f"on Blackwell, it rounds the activations to mxfp{bits} too")
    if inputs in (None, get_scheme(f"mxfp{bits}")):
        return _LOADS
    if bits == 4 and inputs.element == E4M3 and inputs.block != "tensor" and not static:
        return _LOADS
    return _in_place_of(inputs)


def _vllm_fp8(
    weights: Scheme, inputs: Scheme | None, static: bool, is_expert: bool
) -> Answer | None:
    if isinstance(weights.block, int):
        return None
    if inputs is None:
        return None if is_expert else _LOADS
    if inputs.element != E4M3:
        return _in_place_of(inputs)
    if isinstance(weights.block, tuple):
        return None if static else _LOADS
    return None if is_expert and weights.block != inputs.block else _LOADS


def _in_place_of(inputs: Scheme) -> Answer:
    return Answer("misreads", f"vLLM would not round these layers' inputs to {inputs.name}")
