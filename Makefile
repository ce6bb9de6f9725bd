# Every target installs what it needs into .venv. Set PYTHON to pick the interpreter of a new .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := $(shell command -v uv 2>/dev/null || echo .uv/bin/uv)

# uv ignores pip's settings. Pass on a folder of local wheels, which may hold a CPU-only PyTorch.
FIND_LINKS := $(addprefix --find-links ,$(PIP_FIND_LINKS))
# Without bytecode, every start-up is several times slower wherever Python may not write it later.
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt $(FIND_LINKS)

.SECONDARY:
.PHONY: quickstart ui install test test-slow test-cluster test-programs test-buckets test-pods test-slurm proofs lint constraints

quickstart: install
	@$(BIN)/marin-assets run quickstart

ui: install
	@$(BIN)/marin-assets ui

install: $(VENV)/.installed

install-%: $(VENV)/.installed-% ;

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# These wait much of the time, so `make -j2 test-cluster` runs them side by side.
test-cluster: test-pods test-buckets test-slurm

test-programs: $(VENV)/.installed-test
	$(BIN)/python -m marin_assets_tests.cluster.rig.programs

test-buckets: test-programs
	$(BIN)/pytest -m cluster marin_assets_tests/cluster

test-pods: test-programs
	$(BIN)/python -m marin_assets_tests.cluster.rig.sandbox $(BIN)/pytest -m pods -rsf marin_assets_tests/cluster/pods

test-slurm: test-programs
	$(BIN)/python -m marin_assets_tests.cluster.rig.slurm $(BIN)/pytest -m slurm -rsf marin_assets_tests/cluster/slurm

proofs: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -p marin_assets_tests.conftest -rsf benchmarks/proofs

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml --output-file constraints.txt

.uv/bin/uv:
	@echo "Installing uv into .uv"
	@{ $(PYTHON) -m venv .uv && .uv/bin/pip install --quiet --disable-pip-version-check uv; } \
		|| { rm -rf .uv && $(PYTHON) -m pip install --quiet --target .uv uv; }

$(BIN)/python: | $(UV)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	@$(UV) venv --quiet --allow-existing --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	@echo "Installing marin-assets into $(VENV)"
	@$(INSTALL) --editable .
	@$(BIN)/python -m compileall -q marin_assets
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed | $(UV)
	@echo "Installing the $* extra into $(VENV)"
	@$(INSTALL) --editable '.[$*]'
	@touch $@
