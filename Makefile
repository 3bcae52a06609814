PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: bench board test lint serve site speed

bench: .venv/.core
	$(BIN)/sensegym bench

board: .venv/.core
	$(BIN)/python leaderboard/remake.py $(if $(ONLY),--only $(ONLY))

# Many tests start a process, which without bytecode files would compile the package again.
test: .venv/.all
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

site: .venv/.docs
	$(BIN)/python -m mkdocs build

serve: site
	$(BIN)/python -m http.server --directory site --bind 127.0.0.1

speed: .venv/.all
	set -e; for script in eval/speed/*.py; do $(BIN)/python $$script; done

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.docs: .venv/.core
	$(INSTALL) --editable '.[docs]'
	touch $@

# The tests import a small part of these, and compile that part themselves.
.venv/.all: .venv/.core
	$(INSTALL) --no-compile --editable '.[learn,logs,cluster,docs,dev]'
	$(INSTALL) --no-deps --group gym-pusht
	touch $@ .venv/.docs
