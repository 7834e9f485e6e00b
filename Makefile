# Each target sets up its own virtual environment, with an editable install. JAXGATHER_CUDA=OFF skips
# the CUDA extension, and EXTRAS=cuda12 or cuda13 installs JAX's GPU support.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
READY = $(VENV)/installed $(EXTRAS:%=$(VENV)/with-%)
PIP = $(RUN) -m pip install --quiet
SOURCES = pyproject.toml CMakeLists.txt $(shell find ffi kernels)
NATIVE = $(shell find ffi kernels tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo build quick test lint format benchmark applications fuzz dist clean

demo: $(READY) $(VENV)/with-demo
	$(RUN) examples/jraph_attention.py
	$(RUN) examples/compare_with_lax.py

build: $(READY)

quick: $(READY) $(VENV)/with-test
	$(RUN) -m pytest -q -n auto --dist worksteal --cases sample -m 'not slow and not toolchain' $(ARGS)

test: $(READY) $(VENV)/with-test
	$(RUN) -m pytest -q -n auto --dist worksteal --cases sample $(ARGS)

fuzz: $(READY) $(VENV)/with-test
	$(RUN) -m tests.fuzz $(ARGS)

benchmark: $(READY) $(VENV)/with-benchmark
	$(RUN) -m benchmarks $(ARGS)

applications: $(READY) $(VENV)/with-libraries $(VENV)/applications
	PYTHONPATH=$(VENV)/applications $(RUN) -m benchmarks.applications $(ARGS)

$(VENV)/applications: benchmarks/applications/packages.txt | $(RUN)
	rm -rf $@
	$(PIP) --no-deps --target $@ -r $<

lint: $(VENV)/installed $(VENV)/with-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/with-lint
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE)

# The sdist, and from it a cp311 wheel and a cp312-abi3 wheel for all later Pythons. They are
# compiled for the same GPUs as cibuildwheel's.
PYTHON311 ?= python3.11
PYTHON312 ?= python3.12
dist: $(RUN)
	$(PIP) build
	rm -rf dist
	$(RUN) -m build --sdist
	for python in $(PYTHON311) $(PYTHON312); do \
	  CUDAARCHS=$$($(call setting,["tool"]["cibuildwheel"]["linux"]["environment"]["CUDAARCHS"].split())) \
	  JAXGATHER_CUDA=$${JAXGATHER_CUDA:-ON} $$python -m pip wheel --no-deps -w dist dist/*.tar.gz || exit; \
	done

clean:
	rm -rf $(VENV) build dist results

# A command that prints a list from pyproject.toml, an item on each line.
setting = $(RUN) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

$(RUN):
	$(PYTHON) -m venv $(VENV)

# The build's tools live in the environment, so that its folder stays valid from one build to the
# next, and only what has changed is compiled. The jaxlib is the one that JAX brings.
$(VENV)/with-tools: pyproject.toml | $(RUN)
	$(call setting,["build-system"]["requires"]) | grep -v jaxlib > $@.txt
	$(call setting,["project"]["dependencies"]) >> $@.txt
	$(PIP) -r $@.txt
	$(RUN) -c 'from scikit_build_core import build; \
	  print(*build.get_requires_for_build_editable(), sep="\n")' > $@.txt
	$(PIP) -r $@.txt
	touch $@

$(VENV)/installed: $(SOURCES) $(VENV)/with-tools
	@echo "Building jaxgather; the first build takes a few minutes."
	$(PIP) --no-build-isolation --config-settings build-dir=$(VENV)/build --editable .
	touch $@

# An extra's packages, without building jaxgather again.
$(VENV)/with-%: pyproject.toml | $(RUN)
	$(call setting,["project"]["optional-dependencies"]["$*"]) > $@.txt
	$(PIP) -r $@.txt
	touch $@
