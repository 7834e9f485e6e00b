# Each target sets up its own virtual environment. JAXGATHER_CUDA=OFF skips the CUDA extension,
# and EXTRAS=cuda13 installs JAX's GPU support.
PYTHON ?= python3
VENV ?= .venv
RUN = PYTHONPATH=$(CURDIR) $(VENV)/bin/python
READY = $(VENV)/installed $(EXTRAS:%=$(VENV)/with-%)
PIP = $(VENV)/bin/python -m pip install --quiet
SOURCES = pyproject.toml CMakeLists.txt $(shell find ffi kernels -type f)
NATIVE = $(shell find ffi kernels tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint format benchmark fuzz dist clean

demo: $(READY)
	$(RUN) examples/compare_with_lax.py

test: $(READY) $(VENV)/with-test
	$(RUN) -m pytest -q -n auto $(ARGS)

fuzz: $(READY) $(VENV)/with-test
	$(RUN) -m tests.fuzz $(ARGS)

benchmark: $(READY) $(VENV)/with-benchmark
	$(RUN) -m benchmarks $(ARGS)

lint: $(VENV)/installed $(VENV)/with-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/with-lint
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE)

# The sdist, and from it a cp311 wheel and a cp312-abi3 wheel for all later Pythons. They carry
# machine code from Ampere to Blackwell, and Hopper's PTX for any other GPU.
RELEASE_ARCHS = 80-real;90;100-real;120-real
PYTHON311 ?= python3.11
PYTHON312 ?= python3.12
dist: $(VENV)/bin/python
	$(PIP) build
	rm -rf dist
	$(VENV)/bin/python -m build --sdist
	for python in $(PYTHON311) $(PYTHON312); do \
	  CUDAARCHS='$(RELEASE_ARCHS)' JAXGATHER_CUDA=$${JAXGATHER_CUDA:-ON} \
	    $$python -m pip wheel --no-deps -w dist dist/*.tar.gz || exit; \
	done

clean:
	rm -rf $(VENV) build dist results

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(VENV)/bin/python
	@echo "Building jaxgather; the first build takes a few minutes."
	$(PIP) .
	touch $@

# An extra's packages, without building jaxgather again.
$(VENV)/with-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
	  print(*project["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(PIP) -r $@.txt
	touch $@
