# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint mutations faults bench bench-accuracy bench-importing bench-rounds

demo: $(VENV)/installed
	$(BIN)/epsilo demo

test: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

mutations: $(VENV)/installed-dev
	$(BIN)/python tests/mutations.py

faults: $(VENV)/installed-dev
	$(BIN)/python tests/fault_run.py --kills 50

bench: $(VENV)/installed-dev
	$(BIN)/python benchmarks/steps.py "$(EPSILO_DATA)"
	$(BIN)/python benchmarks/steps.py "$(EPSILO_DATA)" --memory

bench-accuracy: $(VENV)/installed-dev
	$(BIN)/python benchmarks/accuracy.py "$(EPSILO_DATA)"

bench-importing: $(VENV)/installed-dev
	$(BIN)/python benchmarks/importing.py --reports 100000 1000000 --repeats 3

bench-rounds: $(VENV)/installed-dev
	$(BIN)/python benchmarks/rounds.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/installed
