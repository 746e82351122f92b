# Each target sets up .venv and whatever else it needs. They take a C++20 compiler and Python 3.11 or later.
PYTHON ?= python3
JOBS ?= $(shell nproc)

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# CMake and pip would call one compiler by two names, and ccache would then share nothing between their builds.
ifeq ($(origin CXX),default)
export CXX := c++
endif
ifneq ($(shell command -v ccache),)
export CCACHE_BASEDIR := $(CURDIR)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CMAKE_CUDA_COMPILER_LAUNCHER := ccache
endif

INSTALL := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
# Prints the requirements that a Python expression takes from pyproject.toml, which it knows as `toml`.
listed = $(VENV)/bin/python -c 'import tomllib; toml = tomllib.load(open("pyproject.toml", "rb")); print(*$(1), sep="\n")'
NATIVE := CMakeLists.txt $(shell find cmake include src python/bindings python/CMakeLists.txt -type f)
CXX_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

.PHONY: demo test test-python test-cpp build lint format clean

demo: build
	$(VENV)/bin/halfbyte demo

test: test-cpp test-python

test-python: build .venv/.extra-test
	$(VENV)/bin/pytest

test-cpp: .venv/.tools
	$(VENV)/bin/cmake -S . -B build/cpp -G Ninja -DHALFBYTE_TESTS=ON -DPython_EXECUTABLE=$(VENV)/bin/python
	$(VENV)/bin/cmake --build build/cpp
	$(VENV)/bin/ctest --test-dir build/cpp --parallel $(JOBS) --output-on-failure

# An editable install: a change to Python needs no build, and a change to C++ an incremental one.
build: .venv/.built

# mypy reads the stub of halfbyte._core, which the build generates.
lint: build .venv/.extra-lint
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format: .venv/.extra-lint
	$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff check --fix
	$(VENV)/bin/ruff format

clean:
	rm -rf build .venv/.built python/halfbyte/_core.pyi

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; set PYTHON")'
	$(PYTHON) -m venv $(VENV)

.venv/.tools: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing the dependencies into .venv"
	@$(call listed,toml["build-system"]["requires"] + toml["project"]["dependencies"]) > $@.txt
	@$(INSTALL) -r $@.txt 'cmake>=3.28' ninja
	@$(VENV)/bin/python -B cmake/build_backend.py | xargs -r $(INSTALL)
	@touch $@

.venv/.extra-%: .venv/.tools
	@echo "Installing the $* tools into .venv"
	@$(call listed,toml["project"]["optional-dependencies"]["$*"]) > $@.txt
	@$(INSTALL) -r $@.txt
	@touch $@

.venv/.built: .venv/.tools $(NATIVE)
	@echo "Building Halfbyte; the first time takes a few minutes"
	@touch $@.started
	@$(INSTALL) --no-build-isolation --no-deps --editable . --config-settings build-dir=build/python
	@cp build/python/bin/_core.pyi python/halfbyte/
	@mv $@.started $@

include cmake/gpu.mk cmake/wheel.mk
