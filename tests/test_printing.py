import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from tests.support import normal

W = normal(64, 256)
RECIPE = nf.DelayedScaling(16)


def used_state():
    return RECIPE.advance(RECIPE.cast(jnp.array([1.0, -896.0]), RECIPE.init())[1])


def statistics():
    return nf.ptq.Statistics.init(256).update(W)


VALUES = {
    "FloatFormat(e4m3: S1 E4 M3, bias 7, 0.001953 to 448, specials fn)": lambda: nf.get_format(
        "e4m3"
    ),
    "IntFormat(int4: -8 to 7)": lambda: nf.get_format("int4"),
    "TableFormat(nf4: 16 values, -1 to 1)": lambda: nf.get_format("nf4"),
    "nvfp4: e2m1, e4m3 scale per 16, tensor scale, absmax": lambda: nf.get_scheme("nvfp4"),
    "history=16, margin=0, reduction='max', forward='e4m3', backward='e5m2'": lambda: RECIPE,
    "Recommended: fp8": lambda: nf.plan("8B"),
    "Entropy(whole=0.000, floor=0.000)": lambda: nf.lossless.entropy(nf.quantize(0 * W, "int8")),
}
TREES = {
    "mxfp4, shape=(64, 256), axis=-1, 8,704 bytes, 4.25 bits": lambda: nf.quantize(W, "mxfp4"),
    "Compressed(fixed, shape=(64, 256), 24,6": lambda: nf.lossless.compress(W.astype(jnp.bfloat16)),
    "sqnr_db=inf, clipped=0.00%, flushed=0.00%": lambda: nf.error_report(np.ones(4), "bf16"),
    "e4m3, scale=2, latest_amax=896, saturation=50.00%, underflow=0.00%": used_state,
    "\n  grad=ScalingState(e5m2, scale=1,": RECIPE.init_dot,
    "Statistics(hessian=-": statistics,
    "3 columns in bf16": lambda: nf.ptq.keep_salient(W, statistics(), "int8"),
    "Prepared(int8, matrix=(256, 64))": lambda: nf.prepare(nf.quantize(W, "int8").T),
}


@pytest.mark.parametrize("expected", VALUES | TREES)
def test_a_summary_and_not_the_leaves(expected):
    text = repr((VALUES | TREES)[expected]())
    assert expected in text and "Array([" not in text and len(text.splitlines()) < 12


@pytest.mark.parametrize("expected", TREES)
def test_a_tree_prints_whatever_its_leaves_are(expected):
    tree = TREES[expected]()
    printed = []
    jax.eval_shape(lambda traced: printed.extend([repr(traced), repr(tree)]), tree)
    changes = jnp.shape, lambda _: jax.P(), lambda _: None, lambda leaf: jnp.stack([leaf, leaf])
    printed += [repr(jax.tree.map(change, tree)) for change in changes]
    printed.append(repr(jax.eval_shape(lambda: tree)))
    assert printed[1] == repr(tree)
    assert all(text.startswith(type(tree).__name__) for text in printed)
