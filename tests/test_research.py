"""The notebooks run at a small size, with public names alone."""

import ast
import inspect
import shutil
from pathlib import Path

import pytest

import numfmt as nf
from tests.llm.tiny import save_model
from tests.support import normal

refresh = pytest.importorskip("research.refresh")  # jupytext is absent from GPU machines
DOCS = Path(__file__).parents[1] / "docs"
SMALL = {
    "any_function": {"SCHEMES": ["int4"], "SIZE": 16, "BATCHES": 2, "BATCH": 8},
    "range_and_precision": {"ROWS": 2, "COLUMNS": 1024},
    "quality_per_bit": {"RECORD": DOCS.parent / "research/frontier.json"},
    "six_operands": {
        "STEPS": 30,
        "SEEDS": 1,
        "WIDTH": 32,
        "BATCH": 32,
        "ROUNDINGS": ["nearest_even"],
        "OPERANDS": [("output", "activations"), ("input_gradient", "weights")],
    },
    "solver_convergence": {
        "SIZE": 32,
        "STEPS": 2000,
        "FORMATS": ["bf16"],
        "ROUNDINGS": ["nearest_even", "stochastic"],
    },
    "sum_length": {
        "SIDE": 2,
        "LENGTHS": [128, 4096],
        "CARDS": {"fp16": ["H100"], "FP8": ["H100"]},
    },
    "delayed_scaling": {"STEPS": 80, "VALUES": 1024},
    "exponent_entropy": {"SCHEMES": ["fp8"], "LENGTH": 8},
    "finding_a_layout": {"ROWS": 32, "COLUMNS": 256, "NOISES": [0, 1]},
    "footprint_or_speed": {"SIZE": 128, "MANY": 4, "ROUNDS": 1, "SCHEMES": ["nvfp4"]},
}
EXPECTED = {
    "any_function": lambda v: v["errors"][1] < 0.7 * v["errors"][0],
    "range_and_precision": lambda v: v["by_outlier"]["int8"][12] < 3 < v["by_outlier"]["fp8"][12],
    "quality_per_bit": lambda v: min(v["gains"].values()) > 3,
    "six_operands": lambda v: (
        v["baseline"] < 4 and all(0 < abs(c) < 9 for c in v["least"].values())
    ),
    "solver_convergence": lambda v: v["gains"][0] > 2,
    "sum_length": lambda v: (
        v["curves"]["FP8", "positive", "H100", 128][1]
        < v["curves"]["FP8", "positive", "H100", None][1] / 20
    ),
    "delayed_scaling": lambda v: "a history of 16 spoils 17 steps" in v["conclusion"],
    "exponent_entropy": lambda v: v["entropies"]["Gaussian"] == pytest.approx(2.545, abs=0.02),
    "finding_a_layout": lambda v: "7, 5, 3, 1, 6, 4, 2, 0" in v["conclusion"],
    "footprint_or_speed": lambda v: v["smaller"]["nvfp4"] == pytest.approx(16 / 4.5, 0.01),
}


def save_resnet(path):
    """With no residual block, so that it compiles quickly."""
    tensors = {
        "conv1.weight": normal(16, 3, 3, 3),
        "fc.weight": normal(8, 16),
        "fc.bias": normal(8),
    }
    parts = "running_mean", "running_var", "weight", "bias"
    nf.checkpoints.save(path, tensors | {f"bn1.{part}": abs(normal(16)) for part in parts})
    return path


@pytest.mark.parametrize("name", refresh.NOTEBOOKS)
def test_a_notebook_runs_and_refreshes_its_part_of_the_docs(name, tmp_path):
    model = {"MODEL": str(save_model(tmp_path / "model"))} if "LENGTH" in SMALL[name] else {}
    model = {"MODEL": save_resnet(tmp_path / "model")} if name == "any_function" else model
    variables = refresh.run(name, **SMALL[name], **model)
    assert EXPECTED[name](variables)
    (tmp_path / "figures").mkdir()
    page = Path(shutil.copy(DOCS / "measurements.md", tmp_path))
    before = page.read_text("utf-8")
    refresh.publish(name, variables, tmp_path)
    after = page.read_text("utf-8")
    assert variables["conclusion"] in " ".join(after.split())
    assert after.count("\n\n") == before.count("\n\n")
    assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", refresh.NOTEBOOKS)
def test_a_notebook_uses_public_names(name):
    source = (refresh.FOLDER / f"{name}.py").read_text("utf-8")
    imports = 0 if name == "quality_per_bit" else 1  # it only draws a record
    assert source.count("numfmt") == source.count("import numfmt as nf") == imports
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            package, _, part = ast.unparse(node.value).partition(".")
            if package == "nf" and part.isidentifier() and inspect.ismodule(getattr(nf, part)):
                assert node.attr in getattr(nf, part).__all__
