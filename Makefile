PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest
# Three workers keep two cores busy, since tests also wait.
WORKERS ?= 3
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
IN_TESTBED = $(BIN)/python -m tests.testbeds $(1) -- $(PYTEST)
SLOW_TESTS := $(filter-out %/test_main_path.py,$(wildcard tests/end_to_end/test_*.py)) \
	tests/simulation tests/server/jobs/scheduling/test_simulator.py
OTHER_SUITES := $(SLOW_TESTS) $(addprefix tests/,agent/runtimes browser docs \
	promises/test_schemathesis.py sdk/train/recipes worker/providers)
NO_POSTGRESQL := tests/agent tests/sdk
# Or each test process would compile Gardu and its tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo lint format docs test test-fast test-postgresql test-slow \
	test-schema test-browser test-docs test-recipes testbeds test-providers test-deploy \
	test-docker test-kubernetes test-slurm test-gpu simulate chaos chaos-volumes bench

help: ## List the targets
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 17

install: $(INSTALLED) ## Make the virtual environment

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Gardu needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@# pip takes torch, since its settings may name a build for this machine. uv is quicker for the rest.
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt torch uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable '.[server,train,dev]'
	@touch $@

demo: install ## Train on two local nodes and print the bill
	$(BIN)/gardu demo

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install ## Fix style
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install ## Write the generated references and docs/openapi.json
	$(BIN)/python -m tests.promises.surface
	$(BIN)/python -m tests.docs.references

test: install ## Run the checks and the tests that every change needs
	$(MAKE) --no-print-directory --jobs 2 lint test-fast

test-fast: install ## Run those tests without the checks
	$(PYTEST) $(IN_PARALLEL) $(addprefix --ignore ,$(OTHER_SUITES)) -m 'not repeat_on_postgresql'

test-postgresql: install ## Repeat on PostgreSQL what they ran only on SQLite
	$(PYTEST) $(IN_PARALLEL) $(addprefix --ignore ,$(OTHER_SUITES) $(NO_POSTGRESQL)) -m repeat_on_postgresql

test-slow: install ## Run the simulations, and the end-to-end tests beyond the main path
	$(PYTEST) $(IN_PARALLEL) $(SLOW_TESTS)

test-schema: install ## Fuzz every route against the OpenAPI document
	$(PYTEST) tests/promises/test_schemathesis.py

test-browser: install ## Use the dashboard in Chromium
	$(PYTEST) tests/browser

test-docs: install ## Run the guides' commands, and check links and the generated references
	$(PYTEST) tests/docs

test-recipes: install ## Train and serve with every recipe and example; downloads two small models
	$(PYTEST) tests/sdk/train/recipes

testbeds: test-providers test-deploy test-docker test-kubernetes test-slurm ## Run the next five; needs root

test-providers: install ## Test the SSH, EC2 and command providers, and the sandbox runtime
	$(PYTEST) tests/worker/providers tests/agent/runtimes

test-deploy: install ## Test docker-compose.yml and the systemd units
	$(call IN_TESTBED,deploy) tests/testbeds/deploy

test-docker: install ## Test the job image, and the container runtime on Docker and Podman
	$(call IN_TESTBED,docker) tests/testbeds/docker tests/agent/runtimes

test-kubernetes: install ## Test the Kubernetes provider and the Helm chart
	$(call IN_TESTBED,kubernetes) tests/worker/providers tests/testbeds/kubernetes

test-slurm: install ## Test the Slurm provider
	$(call IN_TESTBED,slurm) tests/worker/providers

test-gpu: install ## Run the tests that need a GPU
	$(PYTEST) -m gpu

simulate: install ## Drive the services through 100,000 events of seeded disorder
	$(BIN)/python -m tests.simulation

chaos: install ## Run jobs for ten minutes while the platform's processes are killed
	$(BIN)/python -m tests.chaos

chaos-volumes: install ## Change files for five minutes while processes are killed, and time the saves
	$(BIN)/python -m tests.volume_chaos

bench: install ## Measure the figures in docs/reference/benchmarks.md; the first needs root and Slurm
	$(BIN)/python -m benchmarks.versus_slurm
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.start_latency
	$(BIN)/python -m benchmarks.environment
	$(BIN)/python -m benchmarks.isolation
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.save_stall
	$(BIN)/python -m benchmarks.step_overhead
	$(BIN)/python -m benchmarks.scheduler_pass
	$(BIN)/python -m benchmarks.volumes
	$(BIN)/python -m benchmarks.scratch_disk
	$(BIN)/python -m benchmarks.access
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.billing
	$(BIN)/python -m benchmarks.planner
	$(BIN)/python -m benchmarks.dashboard
