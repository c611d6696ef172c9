BIN := .venv/bin
READY := .venv/.ready
TEST_READY := .venv/.test-ready
LOCK := requirements.lock
# uv finds or downloads the interpreter in .python-version. Where uv is not installed, it is fetched into .uv/.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --constraints $(LOCK) --editable

# The tests' libraries are compiled to bytecode as they are used, which is quicker only if the result is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test install lock

demo: $(READY)
	$(BIN)/unjello demo

test: $(TEST_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

install: $(READY)

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version $$(cat .python-version) --no-header --no-annotate \
		--all-extras --group test pyproject.toml --output-file $(LOCK)

.uv/bin/uv:
	@python3 -m venv .uv && .uv/bin/python -m pip install --quiet uv || \
		{ rm -rf .uv; echo "uv is missing. Install it with: curl -LsSf https://astral.sh/uv/install.sh | sh" >&2; exit 1; }

.venv/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --quiet --clear .venv || \
		{ echo "Python $$(cat $<) is missing. Install it with: $(UV) python install $$(cat $<)" >&2; exit 1; }

$(READY): pyproject.toml $(LOCK) .venv/pyvenv.cfg | $(UV)
	$(INSTALL) .
	@touch $@

$(TEST_READY): pyproject.toml $(LOCK) .venv/pyvenv.cfg | $(UV)
	$(INSTALL) ".[basler,evk4,genicam,perceptual,ros]" --group test
	@touch $@ $(READY)
