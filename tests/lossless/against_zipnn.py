"""Size and decoding speed of `archive` and ZipNN, on one thread. Needs `pip install zipnn torch`.

python -m tests.lossless.against_zipnn model.safetensors
"""

import sys
import zlib

import ml_dtypes  # noqa: F401  (safetensors needs NumPy to know bfloat16)
from safetensors.numpy import load_file

from numfmt.bench.timing import interleaved
from numfmt.lossless import archive


def main(path):
    import torch

    torch.jit.script = lambda function: function  # ZipNN's scripts serve only its lossy mode
    from zipnn import ZipNN

    matrices = [w for w in load_file(path).values() if w.ndim == 2]
    count = sum(w.size for w in matrices)
    zipnn = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    theirs = [zipnn.compress(bytearray(w.tobytes())) for w in matrices]
    ours = [(archive.encode(p), p.shape, p.dtype) for w in matrices for p in archive.pieces(w)]

    def decode_ours():
        for parts, shape, dtype in ours:
            for part in parts:
                zlib.crc32(part)  # a reader of files checks these; ZipNN has no checksum
            archive.decode(parts, shape, dtype)

    def decode_theirs():
        for coded in theirs:
            zipnn.decompress(coded)

    stored = {"archive": [part for parts, *_ in ours for part in parts], "ZipNN": theirs}
    for name, timing in interleaved({"archive": decode_ours, "ZipNN": decode_theirs}, 9).items():
        bits = 8 * sum(map(len, stored[name])) / count
        print(f"{name}: {bits:.3f} bits a weight, {2e-9 * count / timing.median:.2f} GB/s")


if __name__ == "__main__":
    main(sys.argv[1])
