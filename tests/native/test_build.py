"""Building on first use, and going on without."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from numfmt.native import build, library

needs_a_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
USE = """
import numpy as np, numfmt as nf
w = nf.prepare(nf.quantize(np.full((64, 96), 3.0, "f4"), "mxfp4").T)
x = np.ones((2, 96), "f4")
print([float(nf.matmul(x, w)[0, 0]) for _ in range(2)], nf.choose_implementation(x, w))
"""
WITHOUT_ZIG = "import sys; sys.modules['ziglang'] = None\n"


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def tiny_source(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "a.cc").write_text("int a() { return 1; }\n")
    monkeypatch.setattr(build, "SOURCE", tmp_path / "source")
    monkeypatch.setenv("NUMFMT_CACHE", str(tmp_path / "new cache"))
    return tmp_path / "source" / "a.cc"


@needs_a_compiler
def test_the_cache_follows_the_source_and_survives_damage(tiny_source, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        (first,) = set(pool.map(build.built, [None] * 3))
    assert [*first.parent.iterdir()] == [first]
    whole = first.read_bytes()
    first.write_bytes(whole[:999])
    assert build.built(None).read_bytes() == whole
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert build.built(None) == first
    tiny_source.write_text("int a() { return 2; }\n")
    assert len({first, build.built(None), build.built("portable")}) == 3


@needs_a_compiler
def test_a_failure_names_its_cause(tiny_source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    tiny_source.write_text('#error "no such instruction"\n')
    with pytest.raises(build.BuildError, match=r"no such instruction.*ziglang"):
        build.built(None)
    monkeypatch.setenv("NUMFMT_CACHE", str(tiny_source / "cache"))  # root may write anywhere else
    with pytest.raises(build.BuildError, match="set NUMFMT_CACHE to a writable folder"):
        build.built(None)


def test_with_no_compiler_xla_runs_and_one_message_says_why(tmp_path):
    done = python(WITHOUT_ZIG + USE, PATH="", CXX="", NUMFMT_CACHE=str(tmp_path / "empty"))
    assert done.stdout.startswith("[288.0, 288.0] Choice(implementation='xla'")
    assert "no C++ compiler" in done.stdout and done.stderr.count("pip install ziglang") == 1


def test_the_kernels_can_be_turned_off_quietly(monkeypatch, recwarn):
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setenv("NUMFMT_NATIVE", "off")
    assert library.why_not(warn=True) == "NUMFMT_NATIVE is off" and not recwarn
    monkeypatch.setenv("NUMFMT_NATIVE", "sse")
    with pytest.raises(ValueError, match="use avx512, avx2, portable or off"):
        library.why_not()


@pytest.mark.usefixtures("native")
def test_results_do_not_depend_on_the_number_of_threads():
    code = """
import hashlib, numpy as np, numfmt as nf
from numfmt.ptq import products, triangular
rng = np.random.default_rng(0)
w = nf.prepare(nf.quantize(rng.standard_normal((700, 1000), "f4"), "nvfp4").T)
ys = [nf.matmul(rng.standard_normal((rows, 1000), "f4") ** 5, w, "native") for rows in (1, 8, 300)]
ys.append(triangular.positive_definite_solve(products.gram(ys[-1].T), ys[-1]))
print(hashlib.sha256(np.vstack(ys)).hexdigest())
"""
    assert python(code, PJRT_NPROC="1").stdout == python(code, PJRT_NPROC="7").stdout
