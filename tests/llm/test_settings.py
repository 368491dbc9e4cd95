"""Each key of `config.json` is applied as transformers applies it, or refused by name."""

import pytest

import numfmt as nf
from numfmt.llm.models import ARCHITECTURES
from tests.llm.tiny import BASE

MIXED = ["full_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0}
FACTORS = {"short_factor": [1, 1, 2, 2], "long_factor": [1, 2, 3, 4]}


def read(model_type="llama", **options):
    return nf.llm.Config.from_dict(BASE | {"model_type": model_type} | options)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize(
    "options",
    [{"logit_scale": 0.5}, {"is_causal": False}, {"per_layer_config": {"0": {"head_dim": 4}}}],
)
def test_every_family_refuses_a_key_that_it_does_not_apply(model_type, options):
    with pytest.raises(ValueError, match=f"option {next(iter(options))}.* not supported"):
        read(model_type, **options)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("llama", {"sliding_window": 5}, "sliding_window=5"),
        ("llama", {"layer_types": MIXED}, "layer_types"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "RoPE option factor"),
        ("llama", {"rope_scaling": YARN | FACTORS}, "RoPE option short_factor"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 5e5}}, "rope_theta"),
        ("mixtral", {"sliding_window": 5, "layer_types": MIXED}, "layer_types"),
        ("mixtral", {"num_experts": 3, "num_local_experts": 4}, "num_local_experts is 4"),
        ("phi3", {"sliding_window": 5, "layer_types": MIXED}, "layer_types"),
        ("qwen2", {"layer_types": MIXED}, "layer_types"),
        ("qwen3_moe", {"use_sliding_window": True, "layer_types": MIXED}, "layer_types"),
        ("smollm3", {"sliding_window": 5, "layer_types": MIXED}, "layer_types"),
        ("gemma2", {"sliding_window_pattern": 3}, "sliding_window_pattern"),
        ("gemma2", {"sliding_window_size": 7}, "sliding_window_size"),
        ("gpt2", {"rope_theta": 100.0}, "rope_theta"),
        ("gpt2", {"n_positions": 32}, "n_positions is 32"),
        ("gpt_neox", {"rotary_emb_base": 100, "rope_theta": 200}, "rotary_emb_base is 100"),
    ],
)
def test_a_key_of_another_family_or_a_contradiction_is_refused(model_type, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(model_type, **options)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 2}),
        ("llama", {"transformers.js_config": {"dtype": "q4"}, "max_sequence_length": 2048}),
        ("llama", {"unsloth_fixed": True, "unsloth_version": "2025.1", "_name_or_path": "a"}),
        ("llama", {"sliding_window": 5, "use_sliding_window": False, "max_window_layers": 1}),
        ("llama", {"layer_types": ["full_attention"] * 2, "temperature": 0.6, "foo": None}),
        ("qwen2", {"sliding_window": 5, "use_mrope": False, "torch_dtype": "bfloat16"}),
        ("qwen3_moe", {"use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("gemma2", {"sliding_window_size": 4096, "cache_implementation": "hybrid"}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "auto_map": {"AutoConfig": "a"}}),
        ("gpt2", {"n_ctx": 64, "predict_special_tokens": True, "task_specific_params": {"a": 1}}),
        ("gpt_neox", {"hidden_dropout_prob": 0.1, "custom_pipelines": {"a": 1}}),
    ],
)
def test_what_published_configs_add_changes_nothing(model_type, options):
    assert read(model_type, **options) == read(model_type)


def test_windows_follow_transformers():
    assert read("mistral", sliding_window=5, layer_types=MIXED).windows == (None, 5)
    assert read("qwen2", use_sliding_window=True, max_window_layers=1).windows == (None, 4096)


@pytest.mark.parametrize("scaling", [YARN, {"rope_type": "llama3", "factor": 4.0}])
def test_the_outer_original_length_wins(scaling):
    inner = scaling | {"original_max_position_embeddings": 32}
    for given in scaling, inner:
        assert read(rope_scaling=given, original_max_position_embeddings=16).rope.context == 16
    assert read(rope_scaling=inner).rope.context == 32


@pytest.mark.parametrize("old_name", ["su", "yarn"])
def test_phi3_reads_longrope_under_its_old_names(old_name):
    old, new = ({"type": name, "factor": 2.0} | FACTORS for name in (old_name, "longrope"))
    assert read("phi3", rope_scaling=old) == read("phi3", rope_scaling=new)


def test_gemma3_adds_rope_scaling_to_the_layers_with_no_window():
    by_type = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 50.0}}
    linear = {"rope_type": "linear", "factor": 8.0}
    config = read("gemma3_text", rope_parameters=by_type, rope_scaling=linear)
    assert (config.rope.theta, config.rope.factor, config.max_length) == (500, 8, 64)
    assert (config.window_rope.theta, config.window_rope.factor) == (50, 1)


def test_a_registered_architecture_keeps_its_own_keys():
    def config(given):
        llama = nf.llm.Config.from_dict({**given, "model_type": "llama"})
        return llama.but(embedding_scale=given["scale_emb"])

    nf.llm.register(nf.llm.Architecture("mine", config))
    assert read("mine", scale_emb=12, other=1).embedding_scale == 12
    nf.llm.register(nf.llm.Architecture("strict", config, keys=("scale_emb",)))
    assert read("strict", scale_emb=12).embedding_scale == 12
    with pytest.raises(ValueError, match="other=1"):
        read("strict", scale_emb=12, other=1)
