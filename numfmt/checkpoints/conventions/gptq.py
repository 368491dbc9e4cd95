"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

from numfmt.checkpoints.conventions.tool import (
    WORDS_ACROSS_OUTPUTS,
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    layout_of,
    left_out,
    matches,
    refuse,
    refuse_unknown,
    setting,
)
from numfmt.checkpoints.layouts.packing import Packing
from numfmt.quant.scheme import Block

PARTS = {"codes": "qweight", "scale": "scales", "zero_point": "qzeros"}
SETTINGS = """
    bits w_bit wbits group_size q_group_size desc_act sym dynamic format checkpoint_format method
    is_marlin_format pack_dtype rotation activation adapter lm_head meta backend version
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse batch_size
    dataset tokenizer pad_token_id model_seqlen max_input_length cache_block_outputs
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    model_name_or_path model_file_base_name use_exllama disable_exllama exllama_config use_cuda_fp16
    pack_impl offload_to_disk offload_to_disk_path
    autoround_version provider data_type iters lr minmax_lr nsamples seqlen train_bs amp scale_dtype
    enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning gradient_accumulate_steps
    low_gpu_mem_usage to_quant_block_names
"""  # the last three lines are those of AutoRound, which writes this convention too


def for_module(config: Json, module: str) -> Json:
    """With the overrides in `dynamic`: any exclusion wins, and then the first pattern that fits."""
    rules = sorted((config.get("dynamic") or {}).items(), key=lambda rule: rule[0][:1] != "-")
    for pattern, overrides in rules:
        if matches(pattern[2:] if pattern[:2] in ("+:", "-:") else pattern, module, "dynamic"):
            if pattern.startswith("-:"):
                raise left_out("dynamic")
            refuse_unknown(overrides, f"{SETTINGS} zero_point")
            config = {**config, **overrides}
            break
    check(config)
    return config


def check(config: Json) -> None:
    setting(config, "pack_dtype", "int32", "torch.int32")
    setting(config, "data_type", "int")
    refuse(config, "rotation", "activation", "adapter")


def bits_and_block(config: Json) -> tuple[int, Block]:
    bits = config.get("bits") or config.get("w_bit") or config.get("wbits") or 4
    size = config.get("group_size") or config.get("q_group_size") or 128
    return bits, "channel" if size == -1 else size


def _declared(config: Json, module: Module) -> Declared:
    config = for_module(config, module.name)
    stated = (config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    variant = {"gptq": "v1", "gptq_v2": "v2"}.get(stated, stated)
    bits, block = bits_and_block(config)
    needs = ("groups",) * bool(config.get("desc_act") and block != "channel")
    return Declared("marlin" if config.get("is_marlin_format") else variant, bits, block, needs)


TOOL = Tool(
    "gptq",
    [
        Convention(
            "gptq",
            version,
            layout_of(
                name,
                Packing("words", transposed=True),
                element=f"u{name}",
                symmetric=False,
                scales="transposed",
                zero_points=WORDS_ACROSS_OUTPUTS,
                zero_offset=offset,
            ),
            "I32",
            PARTS | {"groups": "g_idx"},
            ("groups",),
        )
        for version, offset in (("v1", 1), ("v2", 0))
        for name in ("int4", "int8")
    ],
    _declared,
    SETTINGS,
    "bits, checkpoint_format and is_marlin_format",
    check,
    side_file="quantize_config.json",
)
