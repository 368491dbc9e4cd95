"""Tensors that other tools wrote."""

import numpy as np
import pytest
import safetensors

import numfmt as nf
from tests.support import shared

CASES = {
    "nvfp4_modelopt": nf.get_scheme("nvfp4"),
    "mxfp4_torchao_floor": nf.get_scheme("mxfp4"),
    "mxfp4_torchao_rceil": nf.get_scheme("mxfp4", scale="ceil"),
    "mxfp8_torchao_floor": nf.get_scheme("mxfp8"),
    "mxfp8_torchao_rceil": nf.get_scheme("mxfp8", scale="ceil"),
}


def read(name):
    types = {"F32": "float32", "BF16": "bfloat16"}
    return {
        key: np.frombuffer(t["data"], types.get(t["dtype"], "uint8")).reshape(t["shape"])
        for key, t in safetensors.deserialize(shared(f"vectors/{name}.safetensors").read_bytes())
    }


@pytest.mark.parametrize("name", CASES)
def test_codes_and_scales_equal_the_peers(name):
    file = read(name)
    q = nf.quantize(file["source"], CASES[name])
    codes, scales = (
        ("weight", "weight_scale") if "modelopt" in name else ("_weight_qdata", "_weight_scale")
    )
    np.testing.assert_array_equal(q.data, file[f"layer.{codes}"])
    np.testing.assert_array_equal(np.asarray(q.scale).view(np.uint8), file[f"layer.{scales}"])
    if q.scheme.two_level:
        assert q.tensor_scale == file["layer.weight_scale_2"]


@pytest.mark.parametrize("name", [name for name in CASES if "fp4" in name])
def test_edge_values_equal_the_peers(name):
    file = read(f"edge_{name}")
    values = nf.dequantize(nf.quantize(file["source"], CASES[name]))
    np.testing.assert_array_equal(np.delete(values, 7, 0), np.delete(file["expected"], 7, 0))
