import pytest

from numfmt.llm.sizes import NAMED_SIZES
from numfmt.planner import GPUS, plan


def test_memory_and_bounds_of_a_parameter_count():
    options = plan("70B", "h100").options
    assert options["bf16"].weight_bytes == 140e9 and options["bf16"].gpus_needed == 2
    assert options["int4"].element_bytes == 35e9
    assert options["nvfp4"].weight_bytes == pytest.approx(70e9 * 4.5 / 8)
    assert options["fp8"].kv_bytes == 4096 * 80 * 2 * 8 * 128 * 2
    assert options["fp8"].decode_bound == pytest.approx(3350 / (70 + 1.34), 0.002)
    assert options["int4"].prefill_bound == pytest.approx(990e12 / 140e9, 0.04)
    assert [name for name in options if options[name].native] == ["bf16", "fp8", "int8"]


def test_a_config_keeps_its_embedding_and_head():
    result = plan(NAMED_SIZES["8b"], kv="fp8")
    assert result.parameters == pytest.approx(8.03e9, 0.001)
    tables = 2 * 128256 * 4096
    assert result.options["int8"].element_bytes == result.parameters + tables
    assert result.options["int8"].kv_bytes == 4096 * 32 * 2 * 8 * (128 + 4)


@pytest.mark.parametrize(
    ("model", "gpu", "options", "expected", "cause"),
    [
        ("8B", "H100", {}, "fp8", "native on Hopper"),
        ("8B", "A100", {}, "int8", "SmoothQuant"),
        ("8B", "H100", {"outliers": True}, "int8", "SmoothQuant"),
        ("70B", "L40S", {}, "int4", "GPTQ or AWQ"),
        ("70B", "L40S", {"gpus": 2}, "fp8", "native on Ada"),
        ("405B", "H100", {}, "int4", "still needs 3 GPUs"),
        ("70B", "B200", {}, "nvfp4", "Blackwell"),
        ("8B", "H100", {"exact": True}, "bf16", "must not change"),
        ("40B", "H100", {"exact": True}, "lossless", "fewer GPUs"),
    ],
)
def test_recommendations(model, gpu, options, expected, cause):
    result = plan(model, gpu, **options)
    assert result.recommendation == expected and cause in result.reason


def test_every_gpu_has_a_source():
    assert all(gpu.source for gpu in GPUS.values())
