PYTHON ?= python3
BIN = .venv/bin
# The GPU checks also run from a bare checkout, with whatever Python has their packages.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test lint full-check gpu-check bundles

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/.ready
	$(BIN)/lfrt demo --output $$(name=demo; n=1; while [ -e $$name ]; do n=$$((n + 1)); name=demo-$$n; done; echo $$name)

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

full-check: test
	$(BIN)/pytest --quiet -m 'slow and not gpu'

gpu-check:
	$(GPU_PYTHON) -c 'from kernels.driver import open_gpu; print(open_gpu(0).name)'
	$(GPU_PYTHON) -m pytest --quiet -m 'gpu and not latency'
	$(GPU_PYTHON) -m benchmarks.gpu
	compute-sanitizer --error-exitcode 1 $(GPU_PYTHON) -m pytest --quiet -m gpu tests/kernels

# The ready bundles, from the shipped weights.
bundles: .venv/.ready
	for name in $(basename $(notdir $(wildcard lfrt/nets/weights/*.safetensors))); do \
		rm -rf runtime/bundles/$$name; \
		CUDA_VISIBLE_DEVICES= $(BIN)/lfrt build $$name -o runtime/bundles/$$name || exit; \
	done
