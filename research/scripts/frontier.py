"""Measure one way to quantize SmolLM2-135M, and put it in `research/frontier.json`.

python -m research.scripts.frontier wiki.valid.raw wiki.test.raw --scheme int4 --effort best
"""

import json
import sys
import tempfile
from pathlib import Path

import numfmt as nf
from numfmt.cli import main

MODEL = "HuggingFaceTB/SmolLM2-135M"
RECORD = Path(__file__).parents[1] / "frontier.json"

if __name__ == "__main__":
    seen, unseen, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        text = [] if "rtn" in options else ["--text", seen]
        if status := main(["quantize", MODEL, *options, *text, "--no-score", "-o", folder]):
            sys.exit(status)
        score = nf.evaluate_checkpoint(folder, MODEL, text=unseen, windows=16, length=512)
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    record = json.loads(RECORD.read_bytes())
    record["ours"][" ".join(options)] = {"bytes": size, "kl": round(score.kl, 4)}
    RECORD.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
