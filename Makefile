# Each target does its own set-up. ARGS goes to Snakemake or pytest:
#   make reproduce ARGS="--config steps=50 run=short"

PYTHON ?= python3
CORES ?= all
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m 1 '^GPU')
# With a GPU, the version that the published figures were measured with.
TORCH ?= torch==$(if $(GPU),2.11.0,2.13.0)

BIN := $(CURDIR)/.venv/bin
IN_VENV := PATH="$(BIN):$$PATH"

.PHONY: reproduce test lint

reproduce: .venv/installed
	$(IN_VENV) snakemake reproduce --cores $(CORES) $(ARGS)

test: .venv/installed-dev
	$(IN_VENV) pytest $(ARGS)

lint: .venv/installed-dev
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) snakemake --lint
	$(IN_VENV) snakefmt --check Snakefile workflow/rules

# The marks are written last, so an interrupted installation starts again.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("drgrpo needs Python 3.11 or newer: name one with PYTHON=")'
	test -x .venv/bin/pip || $(PYTHON) -m venv --clear .venv
	.venv/bin/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/installed-dev: .venv/installed
	.venv/bin/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
