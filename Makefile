PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: study install test test-slow test-services lint server gpu-check

study: .venv/.installed
	$(BIN)/python -m study.launch --space iso_flop $(ARGS)

install: .venv/.installed

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m 'slow and not services' --numprocesses 2 --dist worksteal $(ARGS)

# Needs PostgreSQL, SeaweedFS (weed), Chromium, pdflatex, pdftotext, g++, clang++ and micromamba on the machine.
# .ci/run installs the others. Some tests download GPT-2 and SmolLM2-135M from Hugging Face.
test-services: .venv/.dev .services-old/.installed
	$(BIN)/pytest -m services --numprocesses 2 --dist loadgroup $(ARGS)

# With the Python at hand, which needs torch for CUDA. docs/performance.md lists the rest.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy mlflow/start.py

server: .venv/.dev
	$(BIN)/python mlflow/start.py $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing torch. On Linux its usual build comes with about 3 GB of CUDA. Without a GPU you can stop here,"
	@echo "set PIP_EXTRA_INDEX_URL to the index for the CPU from PyTorch's install page, and run make again."
	$(BIN)/pip install --constraint constraints.txt torch
	$(PIP) --editable .
	touch $@

# The oldest SQLite and MLflow server that a study is tested with.
.services-old/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.services-old/sqlite --channel conda-forge sqlite=3.26
	$(PYTHON) -m venv .services-old/mlflow
	.services-old/mlflow/bin/pip install --quiet mlflow==2.22.2 'sqlalchemy<2.1' 'setuptools<81'
	touch $@

.venv/.dev: .venv/.installed
	$(PIP) --editable '.[cluster,server,dev]'
	touch $@
