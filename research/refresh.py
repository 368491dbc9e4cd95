"""`make research`: run the notebooks, and put each one's `figure` and `conclusion` in the docs."""

import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import jupytext
import matplotlib.pyplot as plt

FOLDER = Path(__file__).parent
NOTEBOOKS = [
    path.stem for path in sorted(FOLDER.glob("*.py")) if path.read_bytes().startswith(b"# %%")
]


def run(name: str, **parameters: Any) -> dict[str, Any]:
    """The notebook's variables. `parameters` replace those in the cell that is tagged so."""
    variables: dict[str, Any] = {"__name__": name}
    for index, cell in enumerate(jupytext.read(FOLDER / f"{name}.py").cells):
        if cell.cell_type == "code":
            exec(compile(cell.source, f"{name}, cell {index}", "exec"), variables)
        if "parameters" in cell.metadata.get("tags", []):
            if unknown := parameters.keys() - variables.keys():
                raise ValueError(f"{name} has no parameter {min(unknown)}")
            variables |= parameters
    return variables


def publish(name: str, variables: dict[str, Any], docs: Path) -> None:
    """The conclusion replaces the paragraph after the figure."""
    page = docs / "measurements.md"
    paragraph = textwrap.fill(variables["conclusion"], 100, break_on_hyphens=False)
    text, found = re.subn(
        rf"(\(figures/{name}\.png\)\n\n)(?:.+\n)+",
        lambda match: f"{match[1]}{paragraph}\n",
        page.read_text(encoding="utf-8"),
    )
    if not found:
        raise ValueError(f"{page} needs figures/{name}.png, and a paragraph after it")
    variables["figure"].savefig(docs / "figures" / f"{name}.png", dpi=100)
    plt.close(variables["figure"])
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NOTEBOOKS):
        sys.exit(f"there is no notebook {min(unknown)}; these are: {', '.join(NOTEBOOKS)}")
    for name in sys.argv[1:] or NOTEBOOKS:
        print(f"\n{name}", flush=True)
        publish(name, run(name), FOLDER.parent / "docs")
