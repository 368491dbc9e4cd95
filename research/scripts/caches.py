"""Time a model with each kind of KV cache, in turns, at a long context.

python -m research.scripts.caches [MODEL]
"""

import dataclasses
import math
import sys

import numfmt as nf
from numfmt.bench import serving

PROMPT, TOKENS, ROUNDS = 2048, 64, 3
CACHES = "int8", "fp8", "int4", "nvfp4"


def main(name: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    model = nf.llm.load_model(name, dtype="float32")
    _, plain = serving.variants(model, [nf.get_scheme("nvfp4")], None, None, None, lambda: None)
    variants = [plain, *(dataclasses.replace(plain, kv=nf.get_scheme(kv)) for kv in CACHES)]
    setup = serving.Setup(PROMPT, TOKENS, ROUNDS, math.inf, None)
    rows = serving.measure(variants, 1, setup, lambda: None)
    for cache, row in zip(("plain", *CACHES), rows, strict=True):
        print(f"{cache}: {row['kv_bytes'] / 1e6:.0f} MB")
        for phase in serving.PHASES:
            rate = row[phase]["tokens_per_second"]
            ratio = rate / rows[0][phase]["tokens_per_second"]
            print(f"  {phase}: {rate:.0f} tokens a second, {ratio:.2f} times the plain cache's")


if __name__ == "__main__":
    main(*sys.argv[1:])
