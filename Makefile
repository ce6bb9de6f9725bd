# Every target installs what it needs into .venv. A new .venv gets the newest Python that is there, unless PYTHON names one.
VENV ?= .venv
BIN := $(VENV)/bin
# The tools that build the manual have an environment of their own, so they cannot change what the tests run on.
DOCS_VENV := $(VENV)-docs
UV := $(shell command -v uv 2>/dev/null || echo .uv/bin/uv)

# A command that lists interpreters, the best first. It runs only when an environment has to be made.
ifdef PYTHON
PYTHONS := $(PYTHON) -c 'import sys; print(sys.executable) if sys.version_info >= (3, 11) else sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
else
PYTHONS := sh scripts/find-pythons.sh
endif

# uv ignores pip's settings. Pass on a folder of local wheels, which may hold a CPU-only PyTorch.
FIND_LINKS := $(addprefix --find-links ,$(PIP_FIND_LINKS))
# Without bytecode, every start-up is several times slower wherever Python may not write it later.
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt $(FIND_LINKS)
# The variable turns off the theme's banner about its successor.
MKDOCS := NO_MKDOCS_2_WARNING=1 $(DOCS_VENV)/bin/mkdocs

.SECONDARY:
.PHONY: quickstart ui install test test-slow test-cluster test-programs test-buckets test-pods test-slurm proofs lint docs docs-serve reference constraints

quickstart: install
	@$(BIN)/marin-assets run quickstart

# It shows the quickstart alone, unless MARIN_EXPERIMENTS is set in the environment or in .env.
ui: install
	@$(BIN)/marin-assets ui $$([ -n "$$MARIN_EXPERIMENTS" ] || grep -qs '^[^#]*MARIN_EXPERIMENTS *=' .env || echo quickstart)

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

docs: $(DOCS_VENV)/.installed
	$(MKDOCS) build --strict

docs-serve: $(DOCS_VENV)/.installed
	$(MKDOCS) serve

reference: install
	$(BIN)/python scripts/write_reference.py

constraints: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml --output-file constraints.txt

# Some Pythons come without venv or pip. Any that has either will do here, and uv itself needs neither.
.uv/bin/uv:
	@echo "Installing uv into .uv"
	@pythons=$$($(PYTHONS)) && printf '%s\n' "$$pythons" | { \
		while read -r python; do \
			rm -rf .uv; "$$python" -m venv .uv >/dev/null 2>&1 && exec .uv/bin/pip install --quiet --disable-pip-version-check uv; \
			rm -rf .uv; "$$python" -m pip --version >/dev/null 2>&1 && exec "$$python" -m pip install --quiet --target .uv uv; \
		done; \
		echo "Found no Python with venv or pip. Install uv, or your system's python3-venv package." >&2; exit 1; }

$(BIN)/python $(DOCS_VENV)/bin/python: | $(UV)
	@pythons=$$($(PYTHONS)) && python=$$(printf '%s\n' "$$pythons" | head -n 1) \
		&& echo "Making $(@:/bin/python=) with $$("$$python" --version) from $$python" \
		&& $(UV) venv --quiet --allow-existing --python "$$python" $(@:/bin/python=)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	@echo "Installing marin-assets into $(VENV)"
	@$(INSTALL) --editable .
	@$(BIN)/python -m compileall -q marin_assets
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed | $(UV)
	@echo "Installing the $* extra into $(VENV)"
	@$(INSTALL) --editable '.[$*]'
	@touch $@

# The pages are plain files, so this installs the docs extra's packages without marin-assets and its dependencies.
$(DOCS_VENV)/.installed: pyproject.toml constraints.txt | $(DOCS_VENV)/bin/python $(UV)
	@echo "Installing the docs extra into $(DOCS_VENV)"
	@$(@D)/bin/python -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["project"]["optional-dependencies"]["docs"], sep="\n")' \
		| $(UV) pip install --quiet --python $(@D)/bin/python --constraints constraints.txt --requirements -
	@touch $@
