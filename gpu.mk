# The targets that need an NVIDIA GPU. With CUDA 13, add GPU_EXTRA=gpu-cuda13.
GPU_EXTRA ?= gpu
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

bench-gpu: $(VENV)/.test $(VENV)/.$(GPU_EXTRA) ## Measure a GPU against its own copy, CuPy and PyTorch
	$(BIN)/python -m pip install --quiet torch
	$(BIN)/python -m benchmarks.gpu $(ARGS)
