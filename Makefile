PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := .venv/.installed

.PHONY: demo docs test test-quick lab lint notebooks

demo: $(READY)
	$(BIN)/python examples/demo.py

# Tiny models gain little from threads, so two processes get one each.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-quick: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not real"

# Jupyter serves the whole checkout, so that the notebooks' links to the manual open.
lab: $(READY)
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The API page is made from the docstrings. A test fails if it is out of date.
docs: $(READY)
	$(BIN)/python scripts/api_page.py

# Executes the notebooks in place, as they are committed. The static figures need Chrome or Chromium.
notebooks: $(READY)
	$(BIN)/python notebooks/execute.py notebooks/*.ipynb

# The pinned torch has no wheel for macOS 13 or an older Linux. There, pip takes the newest one that has.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]' || { \
	  grep -v '^torch==' constraints.txt > .venv/constraints.txt && \
	  $(BIN)/python -m pip install --constraint .venv/constraints.txt --editable '.[dev]'; }
	touch $@
