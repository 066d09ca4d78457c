# Each target installs what it needs into .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-emulated stress demo bench lint venv

# Tests start many interpreters, which must find bytecode even if PYTHONDONTWRITEBYTECODE is set.
# Idle BLAS threads would spin on the other worker's core.
test: .venv/extra-dev .venv/extra-plot .venv/extra-examples
	$(BIN)/python -m compileall -q jitdnn tests
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# Needs Debian or a derivative on x86-64, and root or sudo unless qemu-user is installed.
test-emulated: .venv/extra-dev
	tests/emulated/install.sh
	tests/emulated/run.sh

# Hours in all. PyTorch's newest release is a download of several GB.
stress: .venv/extra-dev .venv/extra-pretrained
	$(BIN)/python -m tests.stress.differential
	$(BIN)/pytest tests/stress tests/kernels tests/primitives/test_size_classes.py --stress
	$(BIN)/pytest tests/graph tests/ops/test_attention.py tests/torch tests/onnx --stress
	$(BIN)/pytest --stress -m 'sweep or hypothesis'
	$(BIN)/pytest tests/test_docs.py tests/installs/check_*.py --stress
	$(PYTHON) -m venv .venv/newest
	.venv/newest/bin/python -m pip install --quiet --upgrade torch --editable '.[dev,pretrained]'
	.venv/newest/bin/pytest tests/torch -W 'error:PyTorch 2:RuntimeWarning'

demo: .venv/extra-examples
	$(BIN)/python examples/mnist_mlp.py

bench: .venv/extra-dev
	$(BIN)/pytest bench/

lint: .venv/extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

venv: $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An empty file records that an extra is installed.
.venv/extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

# Two pips must not write to one environment at once.
.NOTPARALLEL:
