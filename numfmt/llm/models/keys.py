"""The rule for the keys of `config.json`: each is applied, known to change nothing, or refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from numfmt.llm.config import Config

# Every family applies these. A stored bias is added whatever `attention_bias` says.
_APPLIED = """model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers
    num_attention_heads num_key_value_heads head_dim max_position_embeddings tie_word_embeddings
    attention_bias mlp_bias layer_types quantization_config compression_config"""
ROPE_KEYS = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
LLAMA_KEYS = (*ROPE_KEYS, "hidden_act", "rms_norm_eps")

# Regular expressions for the keys that cannot change a token's logits, by what they are about.
_HARMLESS = {
    "where the model came from": r"""_\w+ \w+_version unsloth_\w+ name_or_path model_name auto_map
        custom_pipelines transformers\.js_config is_llama_config finetuning_task""",
    "training": r"""\w*dropout\w* \w+_pdrop initializer_range gradient_checkpointing pretraining_tp
        router_aux_loss_coef router_jitter_noise loss_type tf_legacy_loss n_ctx
        (max_)?seq(uence)?_len(gth)? model_max_length""",
    "how a framework computes": r"""(torch_)?dtype use_bfloat16 use_cache torchscript return_dict
        (attn|cache|experts)_implementation (use_)?flash_att\w+ chunk_size_feed_forward
        reorder_and_upcast_attn is_decoder keys_to_ignore_at_inference
        output_(attentions|hidden_states|router_logits|past|scores|logits)""",
    "heads for other tasks": r"""id2label label2id num_labels problem_type summary_\w+
        task_specific_params predict_special_tokens""",
    "the tokenizer": r"\w+_token(_ids?)? tokenizer_class (tokenizer_)?padding_side prefix",
    "sampling": r"""(max|min)_(length|new_tokens) do_sample early_stopping temperature top_k top_p
        min_p typical_p num_beams num_beam_groups num_return_sequences return_dict_in_generate
        \w+_penalty (encoder_)?no_repeat_ngram_size bad_words_ids (begin_)?suppress_tokens
        remove_invalid_values (epsilon|eta)_cutoff""",
    "windows that another key turns on": "max_window_layers",
}
_IS_HARMLESS = re.compile("|".join(" ".join(_HARMLESS.values()).split())).fullmatch


def check_keys(given: Mapping[str, Any], applied: Collection[str], config: Config) -> None:
    """Refuse each key of `given` that may ask for a function other than that of `config`.

    `applied` names the keys that the family reads, beside those that every family does.
    """
    restated = _restated(config)
    for key, value in given.items():
        if key in applied or key in _APPLIED.split() or value is None or _IS_HARMLESS(key):
            continue
        # A key that is false, zero or empty leaves its feature off.
        agrees = value == restated[key] if key in restated else not value
        if not agrees:
            shown = "" if isinstance(value, dict | list) else f"={value!r}"
            raise ValueError(
                f"the config option {key}{shown} is not supported for {config.model_type}; "
                "if it does not change the model's results, remove it from config.json"
            )
    _check_layer_types(given.get("layer_types") or (), config)


def _restated(config: Config) -> dict[str, Any]:
    """The keys that some configs add to say what their family does anyway, and those values."""
    return {
        "is_causal": True,
        "use_qk_norm": config.qk_norm,
        "sliding_window_size": next(filter(None, config.windows), None),
        "full_attn_mod": 1,
        "interpolate_factor": 1,
    }


def _check_layer_types(types: Collection[str], config: Config) -> None:
    for layer, (stated, window) in enumerate(zip(types, config.windows, strict=False)):
        actual = "sliding_attention" if window else "full_attention"
        if stated != actual:
            raise ValueError(
                f"layer_types has {stated} for layer {layer}, but the other options of this "
                f"{config.model_type} config give it {actual}"
            )
