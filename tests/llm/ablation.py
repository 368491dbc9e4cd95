"""What each step of `auto` adds: `python -m tests.llm.ablation TEXT SCHEME [ACTIVATIONS]`.

It calibrates on the first 16 windows of 512 tokens, and scores 8 later ones.
"""

import sys
from pathlib import Path

from flax import nnx

import numfmt as nf
from numfmt.llm import calibration, evaluation, sites
from numfmt.llm.calibration import Plan, Steps
from numfmt.llm.sensitivity import sensitivities
from numfmt.llm.text import text_windows

MODEL = "HuggingFaceTB/SmolLM2-135M"


def quantized(model, windows, plan, weights):
    copy = nnx.clone(model)
    for index, results in enumerate(calibration.calibrated_blocks(model, windows, plan, weights)):
        block = copy.layers[index] = sites.with_tensors(
            model.layers[index],
            {k: nf.dequantize(t) if isinstance(t, nf.QArray) else t for k, t in results.items()},
        )
        for layer in (layer for site in sites.SITES for layer in site.layers):
            module, name = layer.split(".")
            linear = nf.nn.QuantizedLinear(
                results[f"{layer}.weight"].T, activations=plan.activations
            )
            setattr(getattr(block, module), name, linear)
    return copy


if __name__ == "__main__":
    text, name, *inputs = sys.argv[1:]
    scheme = nf.get_scheme(name, **({"block": 64} if name == "int4" else {}))
    activations = nf.get_scheme(*inputs) if inputs else None
    model = nf.llm.load_model(MODEL)
    tokens = text_windows(Path(text), nf.llm.load_tokenizer(MODEL), 60, 512)
    weights = sensitivities(model, tokens[:16], int)
    names = [sites.prefix(i) + w for i in range(30) for site in sites.SITES for w in site.weights]
    auto = calibration.steps_of("auto", activations)
    ladder = [Steps(None, "nearest"), Steps(auto.scaling, "nearest"), Steps(auto.scaling, "gptq")]
    for steps in dict.fromkeys([*ladder, auto._replace(weighted=False), auto]):
        plan = Plan(steps, dict.fromkeys(names, scheme), activations)
        small = quantized(model, tokens[:16], plan, weights)
        print(name, steps, evaluation.evaluate(model, [small], tokens[20::5])[1].kl, flush=True)
