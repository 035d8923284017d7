# docs/internals/development.md describes these targets.

BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadgroup
NATIVE := engine/native engine/backends/cuda tests/native tests/support/gpu
# The other scripts are checked with those that source them.
SCRIPTS := .ci/run $(wildcard benchmarks/*.sh compose/*.sh scripts/image/*.sh) compose/parts/inside.sh scripts/setup.sh

.PHONY: setup run test test-full lint peer release-fixtures gpu-check clean
# The targets share one virtual environment, and pip cannot install into it twice at once.
.NOTPARALLEL:
# Container images often set this, and each of the tests' many child processes would compile Moebox afresh.
unexport PYTHONDONTWRITEBYTECODE

setup:
	@scripts/setup.sh

run: setup
	@exec $(BIN)/moebox up --runtime process $(ARGS)

test:
	@scripts/setup.sh test
	$(PYTEST) -m "not slow and not full" $(ARGS)

test-full:
	@scripts/setup.sh test cuda12 cuda13
	$(PYTEST) $(ARGS)

lint:
	@scripts/setup.sh test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	find $(NATIVE) \( -name '*.cpp' -o -name '*.h' -o -name '*.cu' \) -exec $(BIN)/clang-format --dry-run --Werror {} +
	$(BIN)/shellcheck --check-sourced $(SCRIPTS)

peer:
	@scripts/setup.sh peer

release-fixtures:
	@scripts/setup.sh test
	$(BIN)/python -m tests.support.surface
	$(BIN)/python -m tests.support.release_home

# No setup first: it runs offline, with the Python that it finds.
gpu-check:
	@bash benchmarks/gpu_check.sh $(ARGS)

clean:
	rm -rf .venv build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +
