# Each target builds its own virtual environment. PYTHON chooses the interpreter, VENV the folder
# and PINS extra requirements, such as PINS=jax==0.10.2.
PYTHON ?= python3
VENV ?= .venv
PINS ?=

.PHONY: demo test lint

demo: $(VENV)/.examples
	$(VENV)/bin/python examples/heisenberg_ipeps.py $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
