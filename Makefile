# `make help` lists the targets. PYTHON= picks the interpreter, and ARGS= is passed on.
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
NEW_PYTHON ?= python3.13
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) conda)

VERSION_OF = $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])'
VERSION := $(shell $(call VERSION_OF,$(PYTHON)) 2>/dev/null)
READY := $(VENV)/.ready-$(VERSION)
# A lesson's cells share one kernel, so each file stays with one worker.
PYTEST = -m pytest -n 2 --dist loadscope $(ARGS)
WHEEL = -m pip wheel --quiet --no-deps --wheel-dir dist .

.PHONY: help lab test lint refresh bench colab badges
.PHONY: test-latest test-conda test-colab test-install test-bfloat16 test-browser

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 16

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The course needs Python 3.11 or newer. Try: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	@test "$$($(call VERSION_OF,$(BIN)/python) 2>/dev/null)" = "$(VERSION)" || \
		$(PYTHON) -m venv --clear $(VENV)
	@$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(BIN)/python -m pip install -r requirements.txt -e .
	@mkdir -p $(VENV)/share/jupyter/lab/settings
	@cp scripts/lab_overrides.json $(VENV)/share/jupyter/lab/settings/overrides.json
	@touch $@

lab: $(READY) ## open the course in JupyterLab
	$(BIN)/jupyter lab --ip=127.0.0.1 --LabApp.default_url=/lab/tree/notebooks/start_here.ipynb \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

test: $(READY) ## run the unit tests, and every lesson against its stored outputs
	$(BIN)/python $(PYTEST)

lint: $(READY) ## ruff on everything, mypy on the source
	$(BIN)/python -m pip install --quiet -r requirements-lint.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

refresh: $(READY) ## run the lessons again and store their outputs
	$(BIN)/python scripts/refresh.py $(ARGS)

bench: $(READY) ## run the benchmarks
	for benchmark in benchmarks/[a-z]*.py; do $(BIN)/python $$benchmark || exit; done

colab: ## build the one file to upload to Colab or Kaggle, in dist/
	@rm -rf build
	$(PYTHON) $(WHEEL)
	@ls dist/*.whl

badges: $(READY) ## write the git remote's URL and the Colab badges into the lessons and README
	$(BIN)/python scripts/stamp.py --remote $(ARGS)

test-latest: ## the suite on the newest releases, without torch (NEW_PYTHON=)
	$(NEW_PYTHON) -m venv --clear .venv-latest
	sed -E '/^torch/d; s/==[^;]*//' requirements.txt > .venv-latest/requirements.txt
	.venv-latest/bin/python -m pip install --quiet -r .venv-latest/requirements.txt -e .
	.venv-latest/bin/python -m pip list | grep -E '^(jax|flax|optax|orbax-checkpoint) '
	.venv-latest/bin/python $(PYTEST)

test-conda: ## the suite in environment.yml's environment (CONDA=)
	rm -rf .venv-conda
	$(CONDA) env create --yes --quiet --prefix "$(CURDIR)/.venv-conda" --file environment.yml
	$(CONDA) run --prefix "$(CURDIR)/.venv-conda" python $(PYTEST)

test-colab: colab ## the lessons through their set-up cell, on Colab's packages (NEW_PYTHON=)
	$(NEW_PYTHON) scripts/try_elsewhere.py colab $(ARGS)

test-install: colab ## the core lessons from the wheel and from a git URL, without torch
	$(PYTHON) scripts/try_elsewhere.py wheel $(ARGS)
	$(PYTHON) scripts/try_elsewhere.py git $(ARGS)

test-bfloat16: $(READY) ## the lessons' asserts, with products rounded as a TPU rounds them
	$(BIN)/python scripts/run_lessons.py --startup scripts/bfloat16_products.py $(ARGS)

test-browser: $(READY) ## drive JupyterLab in Chromium, which must be on PATH or in $CHROMIUM
	$(BIN)/python -m pip install --quiet playwright
	$(BIN)/python -m pytest -m browser tests/course/test_browser.py $(ARGS)
