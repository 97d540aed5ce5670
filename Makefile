# Each target makes the environment that it needs. PYTHON chooses the interpreter: 3.10 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD_ZARR := .tools/zarr2
# Plugins are named, since pytest would recompile all of each package that offers one, such as zarr.
# Bytecode is kept, or every process that a test starts would compile fastpipe again.
PYTEST_OPTIONS := -q --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest \
	-n auto --maxprocesses 4 --dist worksteal
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest $(PYTEST_OPTIONS)
# The peers that need an environment of their own, and the release that ours is raced against.
PEER_PYTHON ?= 3.12
RELEASE := d702296

# The pins were tested on Python 3.11. Several have no build for 3.10, which gets the newest that do.
PINS := $(shell $(PYTHON) -c 'import sys; print("-c requirements/constraints.txt" * (sys.version_info >= (3, 11)))')
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS)

STORAGE_TESTS := tests/stores tests/formats tests/datasets tests/native tests/engine tests/cli/test_inspect.py \
	tests/cli/test_bench.py

.PHONY: demo test test-python test-sanitized test-zarr2 test-frameworks test-lerobot test-windows \
	selfcheck lint bench peers lerobot

demo: $(VENV)/core.stamp
	$(BIN)/fastpipe bench

test: $(VENV)/dev.stamp
	$(PYTEST) $(ARGS)

# The path that runs where the native core could not be built.
test-python: $(VENV)/dev.stamp
	FASTPIPE_NATIVE=0 FASTPIPE_STRICT_BUILD= $(PYTEST) $(STORAGE_TESTS) tests/loaders/test_saved_states.py

# The tests of the C code, on a copy built with AddressSanitizer and UBSan. Needs gcc.
test-sanitized: $(VENV)/dev.stamp
	rm -rf build/sanitized
	CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -g" \
		$(BIN)/python -m pip install --quiet --no-deps --target build/sanitized .
	cp -r tests build/sanitized && cd build/sanitized && FASTPIPE_STRICT_BUILD=1 FASTPIPE_EXAMPLES=1000 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(abspath $(BIN))/python -m pytest -q -s -c /dev/null \
		tests/native tests/cameras/test_pixels.py tests/cameras/test_photographs.py -k 'not dali and not backends'

# Ray Train and the Hugging Face Trainer, on two workers. Needs Linux, for a network of their own.
test-frameworks: $(VENV)/dev.stamp
	$(INSTALL) "ray[train]" transformers
	$(BIN)/pytest -q tests/frameworks $(ARGS)

selfcheck: $(VENV)/dev.stamp
	$(BIN)/fastpipe selfcheck --device cpu --report .benchmarks/selfcheck.json

# The old releases shadow the new ones, which saves a second copy of torch.
test-zarr2: $(VENV)/dev.stamp $(OLD_ZARR)/stamp
	PYTHONPATH=$(abspath $(OLD_ZARR)) $(BIN)/python -c \
		'import numpy, zarr; assert (zarr.__version__[:4], numpy.__version__[:4]) == ("2.18", "1.26")'
	PYTHONPATH=$(abspath $(OLD_ZARR)) $(PYTEST) \
		$(STORAGE_TESTS) tests/plan tests/convert tests/loaders/test_saved_states.py

# The real lerobot-train, in LeRobot's environment. That is several GB, so CI leaves this out.
test-lerobot: lerobot
	HF_HUB_OFFLINE=1 .tools/lerobot/bin/python -m pytest -q --noconftest --show-capture=no \
		tests/datasets/test_lerobot_train.py $(ARGS)

# The suite on Windows' builds of Python and torch, under Wine. Needs wine and micromamba.
test-windows:
	.ci/wine-python -m pytest $(PYTEST_OPTIONS) --timeout 300 $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Rewrites docs/benchmarks.md and the README's chart. A benchmark that misses its target fails, and
# its figures are written all the same.
bench: $(VENV)/dev.stamp peers
	$(INSTALL) -r requirements/bench.txt
	mkdir -p .benchmarks
	$(BIN)/pytest benchmarks -q --benchmark-quiet --benchmark-json=.benchmarks/latest.json $(ARGS); \
		status=$$?; $(BIN)/python -m benchmarks.page .benchmarks/latest.json && exit $$status

peers: lerobot .tools/insitubatch/stamp .tools/$(RELEASE)/fastpipe

# Several GB. Its video decoder needs FFmpeg's shared libraries from the system.
lerobot: .tools/lerobot/stamp

.tools/lerobot/stamp: PACKAGES := "lerobot[dataset,accelerate-dep]==0.7.1" pytest \
	--reinstall-package fastpipe --editable .
.tools/lerobot/stamp: $(wildcard fastpipe/native/*/*.[ch])
.tools/insitubatch/stamp: PACKAGES := insitubatch==0.2.0
.tools/lerobot/stamp .tools/insitubatch/stamp: | $(VENV)/dev.stamp
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PEER_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python $(PACKAGES)
	touch $@

.tools/$(RELEASE)/fastpipe: | $(VENV)/core.stamp
	mkdir -p $(@D)/source
	git archive $(RELEASE) | tar -x -C $(@D)/source
	$(INSTALL) --no-deps --target $(@D) $(@D)/source

$(VENV)/core.stamp: pyproject.toml setup.py requirements/constraints.txt $(wildcard fastpipe/native/*/*.[ch])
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
