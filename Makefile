PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SLOW_TESTS := $(filter-out %/test_main_path.py,$(wildcard tests/end_to_end/test_*.py)) \
	tests/sdk/train/test_resuming.py tests/simulation tests/server/jobs/scheduling/test_simulator.py
# Or each test process would compile Gardu and its tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo test lint format openapi test-slow test-schema test-browser test-recipes test-beds test-gpu simulate chaos bench

help: ## List the targets
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 14

install: $(INSTALLED) ## Make the virtual environment

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Gardu needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[server,train,dev]'
	@touch $@

demo: install ## Train on two local nodes and print the bill
	$(BIN)/gardu demo

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports --no-logo

format: install ## Fix style
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test: lint ## Run the checks and the tests
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder \
		$(addprefix --ignore ,$(SLOW_TESTS) tests/promises/test_schemathesis.py) \
		$(addprefix --ignore tests/,browser sdk/train/recipes worker/providers agent/runtimes)

test-slow: install ## Run the simulations, and the end-to-end tests beyond the main path
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(SLOW_TESTS)

test-schema: install ## Fuzz every route against the OpenAPI document
	$(BIN)/pytest tests/promises/test_schemathesis.py

openapi: install ## Write docs/openapi.json anew
	$(BIN)/python -m tests.promises.surface

test-browser: install ## Use the dashboard in Chromium
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/browser

test-recipes: install ## Train and serve with every recipe and example; downloads two small models
	$(BIN)/pytest tests/sdk/train/recipes

test-beds: install ## Test the providers, runtimes and deploy/ on sshd, Docker, Kubernetes and Slurm; needs root
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/worker/providers tests/agent/runtimes
	$(BIN)/python -m tests.testbeds deploy -- $(BIN)/pytest tests/testbeds/deploy
	$(BIN)/python -m tests.testbeds docker -- $(BIN)/pytest tests/testbeds/docker tests/agent/runtimes
	$(BIN)/python -m tests.testbeds kubernetes -- $(BIN)/pytest tests/worker/providers tests/testbeds/kubernetes
	$(BIN)/python -m tests.testbeds slurm -- $(BIN)/pytest tests/worker/providers

test-gpu: install ## Run the tests that need a GPU
	$(BIN)/pytest -m gpu

simulate: install ## Drive the services through 100,000 events of seeded disorder
	$(BIN)/python -m tests.simulation

chaos: install ## Run jobs for ten minutes while the platform's processes are killed
	$(BIN)/python -m tests.chaos

bench: install ## Measure the figures in docs/benchmarks.md; the first needs root and Slurm
	$(BIN)/python -m benchmarks.versus_slurm
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.start_latency
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.save_stall
	$(BIN)/python -m benchmarks.step_overhead
	$(BIN)/python -m benchmarks.scheduler_pass
	$(BIN)/python -m benchmarks.volumes
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.billing
	$(BIN)/python -m benchmarks.planner
	$(BIN)/python -m benchmarks.dashboard
