# Each target sets up .venv first. `make test PYTHON=python3` uses an existing environment instead.
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)

.PHONY: demo setup test test-slow test-gpu

demo: setup
	$(PYTHON) -m batchgen run --model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 \
		-i examples/prompts.jsonl

setup: $(SETUP)

test: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 $(ARGS)

test-slow: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n 2 --dist worksteal -m slow $(ARGS)

test-gpu: setup
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	$(PYTHON) -m pytest -m gpu $(ARGS)

.venv/ready: pyproject.toml requirements-dev.txt
	python3 -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt -e .
	touch $@
