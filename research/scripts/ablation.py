"""What each pass of `auto` adds: `python -m research.scripts.ablation TEXT SCHEME [ACTIVATIONS]`.

It calibrates on the first 16 windows of 512 tokens, and scores 8 later ones.
"""

import sys
import tempfile
from pathlib import Path

import numfmt as nf
from numfmt.llm.text.windows import text_windows
from numfmt.pipeline import GPTQ, ScaleSearch, SmoothQuant, TokenWeights

MODEL = "HuggingFaceTB/SmolLM2-135M"

if __name__ == "__main__":
    text, scheme, *inputs = sys.argv[1:]
    activations = inputs[0] if inputs else None
    model = nf.llm.load_model(MODEL)
    unseen = text_windows(Path(text), nf.llm.load_tokenizer(MODEL), 60, 512)[20::5]
    ladder = [*[SmoothQuant()] * (activations == "int8"), GPTQ(), ScaleSearch(), TokenWeights()]
    for count in range(len(ladder) + 1):
        with tempfile.TemporaryDirectory() as folder:
            result = nf.quantize_checkpoint(
                MODEL,
                folder,
                scheme,
                method=ladder[:count],
                activations=activations,
                text=text if count else None,
                score=False,
            )
            score = nf.llm.evaluate(model, [nf.llm.load_model(folder)], unseen)[1]
        print(scheme, result.method, score.kl, flush=True)
