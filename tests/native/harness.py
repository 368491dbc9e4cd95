"""Sends the library's calls to another build of the kernels, in a process of its own."""

import contextlib
import struct
import subprocess
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from numfmt.native import build, library

HERE = Path(__file__).parent
WARNINGS = "-Wall", "-Wextra", "-Werror", "-Wno-psabi"


def compiled(compiler, flags, folder):
    sources = [path for path in build.SOURCE.rglob("*.cc") if path.name != "ffi.cc"]
    command = [compiler, *build.FLAGS, *WARNINGS, *flags, "-I", build.SOURCE]
    try:
        build.compile_and_link(command, [*sources, HERE / "harness.cc"], folder / "harness")
    except subprocess.CalledProcessError as error:
        pytest.fail(error.stderr[-3000:], pytrace=False)
    return folder / "harness"


@contextlib.contextmanager
def running(command):
    """Gives the name of the program's instruction set."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as child, pytest.MonkeyPatch.context() as patch:
        name, lanes = child.stdout.readline().decode().split()

        lock = threading.Lock()  # XLA may call from several threads

        def run(*call):
            with lock:
                return exchange(*call)

        def exchange(kernel, settings, arrays, results):
            for text in kernel.encode(), library.packed_settings(settings).tobytes():
                child.stdin.write(struct.pack("q", len(text)) + text)
            child.stdin.write(struct.pack("2q", results, len(arrays)))
            for a in arrays:
                child.stdin.write(library.described(a) + a.tobytes())
            child.stdin.flush()
            read = (np.frombuffer(child.stdout.read(a.nbytes), a.dtype) for a in arrays[-results:])
            return [data.reshape(a.shape) for data, a in zip(read, arrays[-results:], strict=True)]

        def call(kernel, results, operands, settings, vmap_method="sequential", aliases=None):
            shapes, structure = jax.tree.flatten(results)

            def on_host(*arrays):
                batch = arrays[0].shape[: arrays[0].ndim - given[0].ndim]  # that vmap added
                outputs = [np.full((*batch, *each.shape), 77, each.dtype) for each in shapes]
                for operand, result in (aliases or {}).items():
                    outputs[result] = arrays[operand]
                return run(kernel, settings, [*map(np.asarray, (*arrays, *outputs))], len(shapes))

            given = [np.zeros(0, np.uint8) if each is None else each for each in operands]
            return structure.unflatten(
                jax.pure_callback(on_host, shapes, *given, vmap_method=vmap_method)
            )

        def call_on_host(kernel, arrays, settings):
            given = [np.frombuffer(a, np.uint8) if isinstance(a, bytes) else a for a in arrays]
            arrays[-1][...] = run(kernel, settings, given, 1)[0]

        patch.setattr(library, "_load", lambda: library.Library(name, int(lanes), None))
        patch.setattr(library, "call", call)
        patch.setattr(library, "call_on_host", call_on_host)
        jax.clear_caches()  # A cached trace would call the other build.
        try:
            yield name
        finally:
            jax.clear_caches()
    assert child.returncode == 0
