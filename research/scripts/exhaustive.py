"""Encode all 2^32 float32 patterns and compare with ml_dtypes: `make exhaustive`."""

import sys

import numpy as np

import numfmt as nf

CHUNK = 2**24


def mismatches(name: str) -> int:
    count = 0
    for start in range(0, 2**32, CHUNK):
        x = (np.arange(CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        ours = nf.encode(x, name, saturate=False)
        with np.errstate(all="ignore"):
            count += int((x.astype(name).view(np.uint8) != np.asarray(ours)).sum())
    print(f"{name}: {count} of {2**32} inputs differ from ml_dtypes", flush=True)
    return count


if __name__ == "__main__":
    sys.exit(any([mismatches(n) for n in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")]))  # noqa: C419
