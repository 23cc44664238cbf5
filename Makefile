# Each target sets up all that it needs, in .venv. It takes Python 3.10 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
NATIVE := CMakeLists.txt pyproject.toml $(wildcard native/*/*.*)
# Or each of the hundreds of processes that the tests start would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick bench lint stubs clean

demo: .venv/built
	$(BIN)/shardfeed demo

test: .venv/built .venv/test-tools .venv/test-no-deps-tools .venv/deepspeed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST) --no-loadscope-reorder $(ARGS)

quick: .venv/built .venv/test-tools
	$(PYTEST) @tests/quick.txt $(ARGS)

# The peers live in an environment of their own. ARGS=--quick tries the code out.
bench: .venv-bench/built
	PYTHONPATH=benchmarks:tests .venv-bench/bin/python -m peers $(ARGS)
	$(if $(filter --only,$(ARGS)),,.venv-bench/bin/python benchmarks/audio.py $(filter --quick,$(ARGS)))

lint: .venv/built .venv/lint-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(filter native/%,$(NATIVE)) $(wildcard fuzz/*.cpp)
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/built .venv/lint-tools
	$(BIN)/python -m nanobind.stubgen -m shardfeed._native -o src/shardfeed/_native.pyi

clean:
	rm -rf .venv* build dist

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'

.venv/built: $(NATIVE) | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%-tools: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet $(if $(findstring no-deps,$*),--no-deps) --group $*
	touch $@

# In a folder of its own, for one test: accelerate imports DeepSpeed wherever it can. Its build needs torch.
.venv/deepspeed: pyproject.toml | .venv/test-tools
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --upgrade --no-deps --no-build-isolation --target $@ --group deepspeed
	touch $@

.venv-bench/peers: $(wildcard benchmarks/peers/requirements*.txt)
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet -r benchmarks/peers/requirements.txt
	.venv-bench/bin/pip install --quiet --no-deps -r benchmarks/peers/requirements-no-deps.txt
	touch $@

.venv-bench/built: $(NATIVE) | .venv-bench/peers
	.venv-bench/bin/pip install --quiet --editable .
	touch $@
