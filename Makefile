# `make` alone lists the targets. Each one sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The latest Python for which every library of the tests has wheels.
NEWEST_PYTHON ?= 3.14
NEWEST := .venv-newest
OLDEST := .venv-oldest
ARM := .venv-arm
# What the tests in tests/arm.txt import.
ARM_PACKAGES := pytest pytest-xdist astropy h5netcdf hdf5storage imagecodecs netCDF4 nibabel safetensors scipy spectral tensorstore
# Many tests wait for a server or a child process, so three workers suit even two cores.
PYTEST := -m pytest -n 3 --dist loadfile
# The tests that depend most on the interpreter and on the formats' own libraries.
COMPATIBILITY_TESTS := tests/test_real_size.py tests/formats tests/arrays tests/metadata tests/datasets tests/cli/test_command.py

.PHONY: help demo test test-long test-pytorch test-newest test-oldest test-arm lint bench bench-quick clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 21

demo: $(VENV)/.demo ## Turn real photographs from NCHW to NHWC
	PATH="$(abspath $(BIN)):$$PATH" sh samples/demo.sh

test: $(VENV)/.test ## Run the tests
	$(BIN)/python $(PYTEST) -m "not long and not pytorch" $(ARGS)

test-long: $(VENV)/.test ## Run the tests that compile the kernels afresh or kill many jobs
	$(BIN)/python $(PYTEST) -m long $(ARGS)

test-pytorch: $(VENV)/.test $(VENV)/.grib $(VENV)/.pytorch-oracles ## Test with PyTorch, transformers, cfgrib and ngff-zarr, which are large
	$(BIN)/python -m pytest tests/test_with_pytorch.py $(ARGS)
	$(BIN)/python -m pytest tests/test_with_cfgrib.py $(ARGS)
	$(BIN)/python -m pytest tests/test_with_ngff_zarr.py $(ARGS)

test-newest: $(NEWEST)/.test ## Test on conda-forge's Python and the newest libraries; needs micromamba
	$(NEWEST)/bin/python $(PYTEST) $(COMPATIBILITY_TESTS) $(ARGS)

test-oldest: $(OLDEST)/.test ## Test on the oldest libraries that pyproject.toml allows
	$(OLDEST)/bin/python $(PYTEST) $(COMPATIBILITY_TESTS) $(ARGS)

# The files run in the order listed, so that the two slow compilations run side by side.
test-arm: $(ARM)/.test ## Test the compiled code on Arm, emulated by qemu; needs Debian 12 on x86-64
	PYTHONPATH="$(CURDIR)" TPOSE_CACHE_DIR="$(abspath $(ARM))/cache" \
		$(ARM)/bin/python $(PYTEST) --no-loadscope-reorder @tests/arm.txt $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint ## Check style and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.bench ## Measure speed and memory; ARGS=kernels picks a suite
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: $(VENV)/.bench ## The same with fewer cases, for use while tuning
	$(BIN)/python -m benchmarks --quick $(ARGS)

clean: ## Remove what the other targets made
	rm -rf $(VENV) .venv-* .tools build demo dist *.egg-info benchmarks/results

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(VENV)/.pytorch-oracles: | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0 transformers "ngff-zarr[validate]"
	@touch $@

# conda-forge builds Python for an old glibc, so its `os` module lacks some calls of other builds.
$(NEWEST)/.test: pyproject.toml
	rm -rf $(NEWEST)
	micromamba create --quiet --yes --prefix "$(abspath $(NEWEST))" \
		--override-channels --channel conda-forge python=$(NEWEST_PYTHON) pip
	$(NEWEST)/bin/python -m pip install --quiet --editable ".[test]"
	@touch $@

$(OLDEST)/.test: pyproject.toml .ci/floors.py
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python .ci/floors.py > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/floors.txt --editable ".[test]"
	@touch $@

$(ARM)/.test: pyproject.toml tools/arm_python.sh | $(BIN)/python
	rm -rf $(ARM)
	PYTHON=$(BIN)/python tools/arm_python.sh $(ARM) $(ARM_PACKAGES)
	@touch $@

include gpu.mk
