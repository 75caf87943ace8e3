PYTHON ?= python3
VENV ?= .venv
# Installed before the rest, so that pip does not choose a build of its own. For another: make TORCH='torch --index-url ...'
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
CHECKS := soak fuzz decoding traffic compiled-pass front-end install

.PHONY: install demo test test-numpy2 test-slow lint $(CHECKS:%=check-%)

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The server takes a free port, and its log says which.
demo: install
	@set -e; log=$$(mktemp); \
	$(BIN)/dreamserve serve --config configs/demo.yaml --port 0 2>$$log & server=$$!; \
	trap 'kill $$server; wait $$server; rm $$log' EXIT; \
	until grep -q 'ready:' $$log; do kill -0 $$server || { cat $$log; exit 1; }; sleep 0.2; done; \
	cat $$log; \
	$(BIN)/python examples/droid_client.py $$(sed -n 's/.*robots connect to \([^,]*\),.*/\1/p' $$log)

test: install
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# openpi-client pins numpy 1.26, so numpy 2 goes beside the environment and in front of it.
test-numpy2: install
	test -d $(VENV)/numpy2/numpy || $(BIN)/pip install --quiet --no-deps --target $(VENV)/numpy2 'numpy>=2,<3'
	PYTHONPATH=$(VENV)/numpy2 $(BIN)/python -c 'import numpy; assert numpy.__version__.startswith("2.")'
	PYTHONPATH=$(VENV)/numpy2 $(BIN)/pytest -n auto --maxprocesses 4 tests/protocol tests/server/test_clients.py

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(CHECKS:%=check-%): check-%: install
	TORCH='$(TORCH)' $(BIN)/python -m tests.checks.$(subst -,_,$*)
