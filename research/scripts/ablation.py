"""What each pass adds: `python -m research.scripts.ablation TEXT SCHEME [ACTIVATIONS]`.

It calibrates on the first 16 windows of 512 tokens, and scores 8 later ones.
"""

import sys
import tempfile
from pathlib import Path

import numfmt as nf
from numfmt import calibration as passes
from numfmt.calibration import Pass
from numfmt.llm.text.windows import text_windows

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Each step adds its passes, in place of any with the same key.
LADDER: dict[str, dict[str, Pass]] = {
    "Plain rounding": {},
    "SmoothQuant": {"scales": passes.SmoothQuant()},
    "GPTQ": {"rounding": passes.GPTQ()},
    "Scale search": {"search": passes.ScaleSearch(signed=True)},
    "Token weights": {"weights": passes.TokenWeights()},
    "Damping by the count of tokens": {
        "weights": passes.TokenWeights(robust=True),
        "rounding": passes.GPTQ(None),
    },
    "Two-sided rounding": {"rounding": passes.TwoSided()},
    "Error correction": {"correction": passes.ErrorCorrection()},
    "Folded rotation": {"rotation": passes.Rotation()},
    "Equalization": {"scales": passes.Equalization()},
    "Own samples": {"samples": passes.OwnSamples()},
    "Distillation": {"distillation": passes.Distillation()},
}

if __name__ == "__main__":
    text, scheme, *inputs = sys.argv[1:]
    activations = inputs[0] if inputs else None
    model = nf.llm.load_model(MODEL)
    unseen = text_windows(Path(text), nf.llm.load_tokenizer(MODEL), 60, 512)[20::5]
    chosen: dict[str, Pass] = {}
    for name, step in LADDER.items():
        if "scales" in step and (name == "SmoothQuant") != (activations == "int8"):
            continue
        chosen |= step
        with tempfile.TemporaryDirectory() as folder:
            nf.quantize_checkpoint(
                MODEL,
                folder,
                scheme,
                method=[*chosen.values()],
                activations=activations,
                text=text if chosen else None,
                score=False,
            )
            score = nf.llm.evaluate(model, [nf.llm.load_model(folder)], unseen)[1]
        print(f"{name}: {score.kl:.4f}", flush=True)
