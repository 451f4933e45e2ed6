# The targets that need an NVIDIA GPU. GPU_EXTRA follows the driver's CUDA version.
GPU_EXTRA ?= $(if $(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 1[3-9]'),gpu-cuda13,gpu)
SANITIZER ?= $(or $(shell command -v compute-sanitizer),/usr/local/cuda/bin/compute-sanitizer)
GPU_TESTS = env TPOSE_TEST_GPU=1 $(BIN)/python -m pytest tests/kernels/gpu -m gpu

.PHONY: test-gpu bench-gpu

# Some tests make CUDA calls fail on purpose, so the sanitizer does not count those.
test-gpu: $(VENV)/.test $(VENV)/.$(GPU_EXTRA) ## Run the tests on a GPU, then under compute-sanitizer
	$(GPU_TESTS) $(ARGS)
	@command -v $(SANITIZER) >/dev/null || { \
		echo "compute-sanitizer is missing. Install the CUDA toolkit, or set SANITIZER."; exit 1; }
	for tool in memcheck racecheck synccheck; do \
		$(SANITIZER) --tool $$tool --error-exitcode 1 --report-api-errors no --target-processes all \
			$(GPU_TESTS) -k "contract or file_job" $(ARGS) || exit 1; \
	done

# PyTorch is resolved together with the extra, so that both use one version of CUDA.
bench-gpu: $(VENV)/.test $(VENV)/.$(GPU_EXTRA) ## Measure a GPU against its own copy, CuPy and PyTorch
	$(BIN)/python -m pip install --quiet --editable ".[$(GPU_EXTRA)]" torch
	$(BIN)/python -m benchmarks.gpu $(ARGS)
