# Each target sets up .venv first. `make test PYTHON=python3` uses an existing environment instead.
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)

OLDEST_TRITON := $(shell sed -n 's/.*"triton>=\([0-9.]*\).*/\1/p' pyproject.toml)
COMPILE_TESTS := tests/ops/test_compile.py
UNPINNED ?= build/unpinned
# Test processes share the cores, so a thread that waits for another must not spin.
test test-unpinned test-slow: export OMP_WAIT_POLICY := passive

.PHONY: demo setup kernels test test-tritons test-unpinned test-slow test-gpu
.PHONY: test-triton-oldest test-triton-newest

demo: setup
	$(PYTHON) -m batchgen run --model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --chat \
		-i examples/prompts.jsonl

setup: $(SETUP) kernels

# The CPU kernels, compiled in place. Without them, a checkout runs PyTorch's operations.
CPU_KERNELS := kernels/batchgen_kernels/cpu
kernels: $(CPU_KERNELS)/_generic.abi3.so
$(CPU_KERNELS)/_generic.abi3.so: $(wildcard $(CPU_KERNELS)/*.[ch]) $(CPU_KERNELS)/builds.py
	$(PYTHON) setup.py -q build_ext --inplace --force

test: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 --dist worksteal $(ARGS)

# Compile the kernels with the oldest Triton that pyproject.toml admits, and with the newest.
# .ci/run takes the oldest alone. `make test-slow` takes both, for every GPU.
test-tritons: setup
	$(MAKE) -j2 test-triton-oldest test-triton-newest

test-triton-oldest: TRITON_PIN := ==$(OLDEST_TRITON)
test-triton-oldest: export COMPILE_FOR := 89
test-triton-oldest test-triton-newest: test-%: setup
	$(PYTHON) -m pip install -qU --no-deps --target build/$* 'triton$(TRITON_PIN)'
	PYTHONPATH=build/$* $(PYTHON) -m pytest -q $(COMPILE_TESTS) $(ARGS)

# The quick tests, with the versions that `pip install .` brings today. The tools follow, unpinned.
test-unpinned:
	python3 -m venv $(UNPINNED)
	$(UNPINNED)/bin/pip install -qU --upgrade-strategy eager -e .
	sed 's/==[^;]*//' requirements-dev.txt > $(UNPINNED)/tools.txt
	$(UNPINNED)/bin/pip install -q -r $(UNPINNED)/tools.txt -e .
	OMP_NUM_THREADS=1 $(UNPINNED)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 --dist worksteal -m slow \
		--ignore $(COMPILE_TESTS) $(ARGS)
	$(MAKE) test-tritons ARGS='-m slow'
	$(MAKE) test-unpinned ARGS=

test-gpu: $(SETUP)
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	$(PYTHON) -m pytest -m gpu $(ARGS)

.venv/ready: pyproject.toml requirements-dev.txt
	python3 -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt -e .
	touch $@
