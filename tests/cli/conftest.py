import json

import pytest

from numfmt.cli import main
from tests.llm.tiny import save_model


@pytest.fixture
def run(capsys, tmp_path):
    def run(*arguments):
        """What the command printed, and the JSON that it wrote."""
        assert main([*map(str, arguments), "--json", str(tmp_path / "out.json")]) == 0
        return capsys.readouterr().out, json.loads((tmp_path / "out.json").read_bytes())

    return run


@pytest.fixture
def refusal(capsys):
    def refusal(*arguments):
        assert main([*map(str, arguments)]) == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refusal


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "[red]$x_$")
