import numpy as np


def probes():
    """Every bf16 number, its float32 neighbours, and random patterns."""
    coarse = np.arange(2**16, dtype=np.uint32) << 16
    random = np.random.default_rng(0).integers(2**32, size=2**14, dtype=np.uint32)
    x = np.r_[coarse, coarse + 1, coarse - 1, coarse + 2**15, random].view(np.float32)
    return x[~np.isnan(x)]
