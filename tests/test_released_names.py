"""A public name, once released, stays."""

import importlib

import pytest

RELEASED = {
    "numfmt": "BlockScaling Choice CurrentScaling DelayedScaling ErrorReport "
    "FloatFormat Format IntFormat MXFP8Scaling NVFP4Scaling Prepared QArray "
    "Scheme TableFormat choose_implementation decode dequantize encode "
    "error_report fake_quantize get_format get_scheme infer_layout matmul "
    "pack prepare quantize quantize_tree round_to unpack ",
    "numfmt.bench": "count_instructions time_ops time_serving time_training ",
    "numfmt.planner": "GPUS Gpu Option Plan plan ",
    "numfmt.checkpoints": "InferredLayout Layout Packing from_buffers infer_layout load save "
    "to_buffers ",
    "numfmt.formats": "FloatFormat Format IntFormat TableFormat decode encode get_format pack "
    "round_to unpack ",
    "numfmt.llm": "Cache Config Decoder Score evaluate generate load_model load_tokenizer "
    "pair_projections ",
    "numfmt.lossless": "Compressed Entropy compress decompress entropy exponent_entropy stack ",
    "numfmt.nn": "LinenDot LowPrecisionLinear QuantizedEmbed QuantizedLinear Scaling "
    "advance convert_for_training gptq_model quantize_model scaling_states "
    "value_and_grad ",
    "numfmt.ops": "Choice Prepared choose_implementation matmul prepare ",
    "numfmt.ptq": "Mixed Statistics awq awq_scales gptq keep_salient smoothquant_scales "
    "static_scale ",
    "numfmt.quant": "ErrorReport QArray Scheme dequantize error_report fake_quantize "
    "get_scheme quantize quantize_tree ",
    "numfmt.testing": "assert_bit_identical assert_within_format_bound "
    "assert_within_scheme_bound float_formats formats schemes shapes "
    "tensors ",
    "numfmt.training": "BlockScaling CurrentScaling DelayedScaling DotState MXFP8Scaling "
    "NVFP4Scaling Recipe ScalingState advance dot_general value_and_grad ",
}


@pytest.mark.parametrize("package", RELEASED)
def test_they_import(package):
    module = importlib.import_module(package)
    for name in RELEASED[package].split():
        assert name in module.__all__ and getattr(module, name) is not None
