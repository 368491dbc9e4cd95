"""The code in the README and the docs runs, a page at a time, on a tiny model."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from numfmt.cli import main
from tests.llm.tiny import save_model

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
MODELS = re.compile(
    r"HuggingFaceTB/[\w-]+|\bMODEL\b|\bORIGINAL\b|(?<=serve )8B|(?<=compare) (?=--)"
)
SHORT = "--windows 2 --length 16"
SMALL = {
    "compare": SHORT,
    "eval": SHORT,
    "quantize": f"{SHORT} --force",
    "generate": "--tokens 2",
    "bench": "--prompt 4 --tokens 2 --rounds 1",
}


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "nfmt":
        assert main([*arguments, *SMALL.get(arguments[0], "").split()]) == 0, line
    elif program == "make":
        subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True)
    else:
        assert program == "pip", line  # .ci/installed does that


@pytest.mark.parametrize("page", [page for page in PAGES if PAGES[page]])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "model", intermediate_size=64)
    for name in "book.txt", "wiki.valid.raw", "wiki.test.raw":
        Path(name).write_text("a bad café\n" * 40, "utf-8")
    variables = {"__name__": "example"}
    for language, block in PAGES[page]:
        code = MODELS.sub(lambda found: "model" if found[0].strip() else " model ", block)
        if language == "python":
            exec(compile(code, page, "exec"), variables)
        else:
            for line in code.splitlines():
                run_command(line)
