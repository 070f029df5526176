PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-drop-in lint install

demo: install
	$(BIN)/fedcouple demo

# Two workers with one thread each. tests/conftest.py says which tests stay together.
test: install
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder --durations 15

# The strategies alone, in an environment without torch and Ray.
test-drop-in: | $(VENV)
	$(PYTHON) -m venv --clear $(VENV)/drop-in
	$(VENV)/drop-in/bin/pip install --quiet ./drop-in
	FLWR_TELEMETRY_ENABLED=0 $(VENV)/drop-in/bin/python -I tests/strategies/light_install.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV):
	mkdir -p $@

$(VENV)/installed: pyproject.toml | $(VENV)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
