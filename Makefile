# Each target makes the environment that it needs. PYTHON chooses the interpreter: 3.10 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD_ZARR := .tools/zarr2

# The pins were tested on Python 3.11. Several have no build for 3.10, which gets the newest that do.
PINS := $(shell $(PYTHON) -c 'import sys; print("-c requirements/constraints.txt" * (sys.version_info >= (3, 11)))')
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS)

STORAGE_TESTS := tests/stores tests/formats tests/datasets tests/engine tests/cli/test_inspect.py \
	tests/cli/test_bench.py

.PHONY: demo test test-zarr2 lint bench

demo: $(VENV)/core.stamp
	$(BIN)/fastpipe bench

test: $(VENV)/dev.stamp
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# The old releases shadow the new ones, which saves a second copy of torch. The pytest plugin of
# zarr 3 then cannot load.
test-zarr2: $(VENV)/dev.stamp $(OLD_ZARR)/stamp
	PYTHONPATH=$(abspath $(OLD_ZARR)) $(BIN)/python -c \
		'import numpy, zarr; assert (zarr.__version__[:4], numpy.__version__[:4]) == ("2.18", "1.26")'
	PYTHONPATH=$(abspath $(OLD_ZARR)) $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile \
		-p no:zarr $(STORAGE_TESTS) tests/plan tests/convert tests/loaders/test_saved_states.py

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# A benchmark that misses its target fails, and the tables are printed all the same.
bench: $(VENV)/dev.stamp
	$(INSTALL) -r requirements/bench.txt
	mkdir -p .benchmarks
	$(BIN)/pytest benchmarks -q --benchmark-quiet --benchmark-json=.benchmarks/latest.json $(ARGS); \
		status=$$?; $(BIN)/python -m benchmarks.report .benchmarks/latest.json && exit $$status

$(VENV)/core.stamp: pyproject.toml requirements/constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing fastpipe and torch into $(VENV). The first time, this takes some minutes."
	$(INSTALL) --editable .
	touch $@

$(VENV)/dev.stamp: $(VENV)/core.stamp requirements/dev.txt
	$(INSTALL) --editable ".[hdf5,lerobot,images,remote,reference,dali-cuda12]" -r requirements/dev.txt
	touch $@

$(OLD_ZARR)/stamp: requirements/zarr2.txt | $(VENV)/core.stamp
	rm -rf $(OLD_ZARR)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
		--target $(OLD_ZARR) -r $<
	touch $@
