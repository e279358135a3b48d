PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench soak cluster-soak

demo: $(VENV)/.has-demo
	$(BIN)/python examples/service_logs.py $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 4 --dist worksteal $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.as_users_type_check

bench: $(VENV)/.has-bench
	$(BIN)/python -m tests.benchmarks.bench $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python -m tests.benchmarks.soak $(ARGS)

cluster-soak: $(VENV)/.has-test
	$(BIN)/python -m tests.benchmarks.containers $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs one extra. WITH adds requirements, such as another DSPy.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(WITH)
	touch $@
