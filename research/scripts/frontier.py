"""Measures the points of `research/frontier.json` that are ours, and writes each as it is found.

    python -m research.scripts.frontier wiki.valid.raw wiki.test.raw
    python -m research.scripts.frontier wiki.valid.raw wiki.test.raw --scheme int4 --effort best

With options of `nfmt quantize`, it measures that one point. Without, it measures those of `POINTS`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numfmt as nf
from numfmt.cli import main

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECORD = Path(__file__).parents[1] / "frontier.json"
SCHEMES = "--scheme int4", "--scheme nvfp4", "--scheme mxfp4", "--scheme int3 --block 64"
POINTS = [
    *(f"{scheme} --method rtn" for scheme in SCHEMES),
    *SCHEMES,
    "--scheme nvfp4 --activations nvfp4",
    "--bits 4.5",
]


def measured(options: list[str], seen: str, unseen: str) -> dict[str, float]:
    """Calibrates on the text `seen`, and scores the written folder on the text `unseen`."""
    with tempfile.TemporaryDirectory() as folder:
        text = [] if "rtn" in options else ["--text", seen]
        if status := main(["quantize", MODEL, *options, *text, "--no-score", "-o", folder]):
            sys.exit(status)
        score = nf.evaluate_checkpoint(folder, MODEL, text=unseen, windows=16, length=512)
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    figures = {key: round(score[key], 4) for key in ("kl", "kl_standard_error", "perplexity")}
    return {"bytes": size, **figures}


if __name__ == "__main__":
    seen, unseen, *given = sys.argv[1:]
    for options in [given] if given else map(str.split, POINTS):
        point = measured(options, seen, unseen)
        record = json.loads(RECORD.read_bytes())
        record["ours"][" ".join(options)] = point
        RECORD.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
