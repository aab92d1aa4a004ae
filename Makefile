PYTHON ?= python3
REHEARSAL_PYTHON ?= python3.12
BIN = .venv/bin
# The GPU checks also run from a bare checkout, with whatever Python has their packages.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

# pip compiles no bytecode below, so Python must be free to keep that of the modules in use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint full-check gpu-check rehearsal bundles

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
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

full-check: test rehearsal
	$(BIN)/pytest --quiet -m 'slow and not gpu'

GPU_CHECKS = first correctness speed peers sanitizer

gpu-check:
	failed=0; for name in $(GPU_CHECKS); do $(GPU_PYTHON) -m tests.gpu_checks $$name || failed=1; done; exit $$failed

# The same commands on the simulated device, with only a usual GPU machine's packages.
.venv-rehearsal/.ready: tests/gpu_machine.txt
	$(REHEARSAL_PYTHON) -m venv .venv-rehearsal
	.venv-rehearsal/bin/pip install --quiet --requirement $<
	touch $@

rehearsal: .venv-rehearsal/.ready
	for name in $(GPU_CHECKS); do .venv-rehearsal/bin/python -m tests.gpu_checks $$name --simulated || exit; done
	.venv-rehearsal/bin/python -m pytest --quiet -m slow tests/runtime/test_fused.py -k machine_code

# The ready bundles, from the shipped weights.
bundles: .venv/.ready
	for name in $(basename $(notdir $(wildcard lfrt/nets/weights/*.safetensors))); do \
		rm -rf runtime/bundles/$$name; \
		CUDA_VISIBLE_DEVICES= $(BIN)/lfrt build $$name -o runtime/bundles/$$name || exit; \
	done
