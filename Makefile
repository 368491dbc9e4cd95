# Each target but `gpu` creates its own environment from the pinned versions in constraints/.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,docs
BIN := $(VENV)/bin
NEW_JAX := $(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 12))')
CONSTRAINTS ?= constraints/$(if $(filter True,$(NEW_JAX)),python312,python311).txt
PIP := $(BIN)/python -m pip install -q --no-compile --disable-pip-version-check
WANTED := -c $(CONSTRAINTS) -e '.[$(EXTRAS)]'
REPORT ?= reports/gpu.json

.PHONY: compare test native kernels latest lint docs research bench scaling exhaustive interop gpu

compare: $(VENV)/.installed
	$(BIN)/nfmt compare $(ARGS)

test: $(VENV)/.installed
	JAX_PLATFORMS=cpu $(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

# Every instruction set under the sanitizers, compiled as users' machines compile it.
native: $(VENV)/.installed
	NUMFMT_TEST_THOROUGH=1 $(MAKE) test ARGS=tests/native/test_instruction_sets.py

# Every kernel for every architecture, and the other kernel tests that are too long for CI.
kernels:
	$(MAKE) test VENV=.venv-kernels EXTRAS=dev,docs,offline ARGS="-m 'kernel and thorough' $(ARGS)"

latest:
	.ci/latest $(PYTHON)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find numfmt tests -name '*.cc' -o -name '*.h')
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict

research: $(VENV)/.installed
	MPLBACKEND=agg $(BIN)/python -m research.refresh $(ARGS)

scaling: $(VENV)/.installed
	$(BIN)/python -m research.scripts.scaling $(ARGS)

bench: $(VENV)/.installed
	$(BIN)/nfmt bench ops $(ARGS)

exhaustive: $(VENV)/.installed
	$(BIN)/python -m research.scripts.exhaustive

# An environment of its own, since transformers needs older versions of some of our dependencies.
interop:
	$(MAKE) .venv-interop/.installed VENV=.venv-interop EXTRAS=interop CONSTRAINTS=constraints/interop.txt
	.venv-interop/bin/python -m research.scripts.interop $(ARGS)
	.venv-interop/bin/python -m research.scripts.interop_gguf $(filter --quick,$(ARGS))

# Installs nothing: $(PYTHON) must already have JAX with CUDA, Flax and pytest.
gpu:
	$(PYTHON) -m numfmt.bench.gpu_report $(REPORT) $(STAGES) $(ARGS)

# uv takes seconds where pip takes minutes, but only pip reads its own settings for a mirror.
$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit("numfmt needs Python 3.11 or later" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(PIP) uv
	$(BIN)/uv pip install -q -p $(VENV) $(WANTED) || $(PIP) $(WANTED)
	touch $@
