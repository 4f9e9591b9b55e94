PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test pytest lint format clean

demo: $(READY)
	$(BIN)/netcarve search demo --time 1m --max-macs 6M

# The linters use a core that would be idle while pytest starts.
test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# Each process of the tests would compile netcarve again if the environment forbade .pyc files.
pytest: $(READY)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Installing also builds the kernels, so a change to their source installs again.
$(READY): pyproject.toml setup.py constraints.txt $(wildcard src/netcarve/kernels/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

clean:
	rm -rf .venv build dist src/*.egg-info src/netcarve/kernels/*.so
