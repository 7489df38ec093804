PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
FBGEMM ?= 1.8.0
TORCHREC ?= 1.8.0
JOBS ?= 2
MARKS ?= not slow

BIN := $(VENV)/bin
READY := $(VENV)/ready-$(TORCH)-$(FBGEMM)-$(TORCHREC)

.PHONY: demo test test-all lint benchmarks test-latest test-cuda

demo: $(READY)
	$(BIN)/python docs/demo.py

# With bytecode, which spares each of the tests' own pytest runs the compiling of the plugin.
test: $(READY)
	$(BIN)/python -m compileall -q pytest_recbench
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m "$(MARKS)" $(ARGS)

test-all:
	$(MAKE) test MARKS=

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: $(READY)
	$(BIN)/python -m pytest -q -rP benchmarks
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/exact_metrics.py idle
	$(BIN)/python benchmarks/exact_metrics.py cost
	$(BIN)/python benchmarks/scoreboard/run.py exact stored

# The TorchRec tests on the newest supported versions, in an environment of their own.
test-latest:
	$(MAKE) test MARKS= VENV=.venv-latest TORCH=2.14.1 FBGEMM=1.9.0 TORCHREC=1.9.2 \
		ARGS="tests/workloads tests/perf"

# For a GPU machine that has torch and pytest. It installs nothing, and needs no TorchRec.
test-cuda:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		PYTEST_PLUGINS=pytest_recbench.plugin \
		$(PYTHON) -m pytest -rP tests/cuda benchmarks/test_accuracy.py $(ARGS)

# The two FBGEMM builds share a folder, and the default one does not import without a driver.
$(READY): pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) numpy
	$(BIN)/pip uninstall --quiet --yes fbgemm-gpu fbgemm-gpu-cpu 2>/dev/null
	if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
		$(BIN)/pip install --quiet -e ".[dev,torchrec]" \
			torch==$(TORCH) fbgemm-gpu==$(FBGEMM) torchrec==$(TORCHREC); \
	else \
		$(BIN)/pip install --quiet -e ".[dev,torchrec-cpu]" \
			torch==$(TORCH) fbgemm-gpu-cpu==$(FBGEMM) && \
		$(BIN)/pip install --quiet --no-deps torchrec==$(TORCHREC); \
	fi
	touch $@
