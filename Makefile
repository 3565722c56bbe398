# Each target sets up what it needs in $(VENV).
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
BUILD ?= docker build
# The address of PyTorch's index of CPU builds. Without it, pip takes the build that it usually does.
TORCH_INDEX ?=
ROOTFS ?= build/rootfs

.PHONY: demo test test-long lint mutations faults
.PHONY: bench bench-accuracy bench-importing bench-rounds bench-commands
.PHONY: bench-abstention bench-methods bench-prediction bench-forecasts bench-sweeps bench-kinds
.PHONY: images image-cuda wheels image-study

demo: $(VENV)/installed
	$(BIN)/epsilo demo

test: $(VENV)/installed-dev
	$(PYTEST) -m "not long"

test-long: $(VENV)/installed-dev
	$(PYTEST) -m long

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

bench-abstention: $(VENV)/installed-dev
	$(BIN)/python benchmarks/abstention.py "$(EPSILO_DATA)"

bench-methods: $(VENV)/installed-dev
	$(BIN)/python benchmarks/methods.py "$(EPSILO_DATA)"

bench-prediction: $(VENV)/installed-dev
	$(BIN)/python benchmarks/prediction.py "$(EPSILO_DATA)"

bench-forecasts: $(VENV)/installed-dev
	$(BIN)/python benchmarks/forecasts.py "$(EPSILO_DATA)"

bench-kinds: $(VENV)/installed-dev
	$(BIN)/pip install --quiet lifelines
	$(BIN)/python benchmarks/kinds.py "$(EPSILO_DATA)"
	rm $(VENV)/installed-dev  # lifelines has brought an older pandas

bench-sweeps: $(VENV)/installed-dev
	$(BIN)/python benchmarks/sweeps.py "$(EPSILO_DATA)"

bench-commands: $(VENV)/installed-dev
	$(BIN)/python benchmarks/commands.py --reports 1000 100000 1000000

bench-rounds: $(VENV)/installed-dev
	$(BIN)/python benchmarks/rounds.py

images:
	$(BUILD) --file deploy/Dockerfile --target registry --tag epsilo-registry \
		--build-arg TORCH_INDEX=$(TORCH_INDEX) .
	$(BUILD) --file deploy/Dockerfile --target coordinator --tag epsilo-coordinator \
		--build-arg TORCH_INDEX=$(TORCH_INDEX) .

image-cuda:
	$(BUILD) --file deploy/Dockerfile --target registry --tag epsilo-registry:cuda .

wheels: | $(BIN)/pip
	rm -f deploy/wheels/*.whl
	$(BIN)/pip wheel --quiet --constraint constraints.txt --wheel-dir deploy/wheels \
		$(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) '.[transformers]' setuptools

image-study: wheels | $(ROOTFS)
	$(PYTHON) tests/deploy/image_study.py $(ROOTFS)

# Debian 14 is the first with Python 3.14. An older debootstrap knows it only by the script for sid.
$(ROOTFS):
	mkdir -p $(@D)
	debootstrap --variant=minbase --include=python3-venv forky $@.draft "" sid
	mv $@.draft $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/installed
