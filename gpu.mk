# The GPU's targets. docs/gpu.md describes them.
.PHONY: test-gpu bench-gpu install-gpu test-gpu-simulated bench-gpu-simulated rehearse-gpu

# With a GPU. These use the Python that is there, or the one that `install-gpu` has made.
GPU_PYTHON ?= $(or $(wildcard .venv-gpu/bin/python),$(PYTHON))
# Drivers from 610 on print "CUDA UMD Version" where older ones print "CUDA Version".
DRIVER_CUDA = $(shell nvidia-smi 2>/dev/null | sed -En 's/.*CUDA( UMD)? Version: *([0-9]+).*/\2/p')
GPU_EXTRA ?= $(if $(filter 12,$(DRIVER_CUDA)),gpu-cuda12,gpu)

test-gpu: ## On a GPU: tests, sanitizer and benchmark for ten minutes; a second run goes on
	$(GPU_PYTHON) -m tests.kernels.gpu.on_device $(ARGS)

bench-gpu: ## On a GPU: the benchmark alone
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# PyTorch is built for CUDA 13. It is resolved together with the extra, so that they agree.
install-gpu: ## Install what those two need, for a machine that lacks it
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet --editable ".[$(GPU_EXTRA)]" pytest \
		$(if $(filter gpu,$(GPU_EXTRA)),torch)

# With no GPU. CuPy has a folder of its own, outside $(VENV): zarr, xarray and dask import it if
# they find it, which would add to the time and memory of every other test.
CUPY := .venv-cupy
BARE := .venv-bare
WITH_CUPY = env PYTHONPATH="$(abspath $(CUPY))" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
REHEARSAL := $(abspath tests/kernels/gpu/rehearsal)

test-gpu-simulated: $(VENV)/.test $(CUPY)/.installed ## Test real CuPy over a simulated CUDA API
	$(WITH_CUPY) TPOSE_REQUIRE_SIMULATOR=1 $(BIN)/python -m pytest tests/kernels/gpu $(ARGS)

bench-gpu-simulated: $(VENV)/.test $(CUPY)/.installed ## Measure a GPU call's time on the host
	$(WITH_CUPY) $(BIN)/python -m benchmarks.gpu --simulated $(ARGS)

# First with no CuPy at all, then `test-gpu` itself with the simulator in the GPU's place.
rehearse-gpu: $(BARE)/.installed $(CUPY)/.installed ## Run test-gpu as on a bare machine, simulated
	TPOSE_TEST_GPU=1 $(BARE)/bin/python -m pytest -qq -rN -m gpu tests/kernels/gpu
	$(BARE)/bin/python -m benchmarks.gpu --help >/dev/null
	PYTHONPATH="$(REHEARSAL):$(abspath $(CUPY))" TPOSE_SHARED=/nonexistent \
		$(MAKE) --no-print-directory test-gpu GPU_PYTHON=$(BARE)/bin/python ARGS="--small \
		--sanitizer $(REHEARSAL)/compute-sanitizer --results benchmarks/results/gpu-rehearsal $(ARGS)"

# The simulator needs CuPy 14.3. NumPy is removed again, so that each environment keeps its own.
$(CUPY)/.installed: gpu.mk | $(BIN)/python
	rm -rf $(CUPY)
	$(BIN)/python -m pip install --quiet --target $(CUPY) "cupy-cuda12x>=14.3"
	rm -rf $(CUPY)/numpy $(CUPY)/numpy.libs $(CUPY)/numpy-*
	@touch $@

# All that `test-gpu` may count on, besides CuPy. tpose itself is not installed.
$(BARE)/.installed: gpu.mk
	$(PYTHON) -m venv --clear $(BARE)
	$(BARE)/bin/python -m pip install --quiet numpy numba h5py click rich pytest \
		"cuda-toolkit[cudart,nvrtc]==12.*"
	@touch $@
