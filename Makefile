# Every target sets up what it needs in .venv and build/, and redoes only what has changed.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
# Without cached bytecode, every rank compiles torch's Python again.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
CMAKE_OPTIONS := -G Ninja -DCMAKE_BUILD_TYPE=Release -DLOCKSTEP_WERROR=ON \
	-DPython_EXECUTABLE=$(VENV)/bin/python
apt_install = { sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	$$sudo apt-get update -qq && $$sudo apt-get install -qq --yes $(1); }
JOBS ?= $(shell nproc)
CPP_FILES = $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h')
# cpp: as released. thread, address: the transport's tests under that sanitizer.
CPP_TESTS := test-cpp test-thread test-address

.PHONY: demo test setup build opinfo models bench wheel test-gpu test-install lint format clean googletest test-python $(CPP_TESTS)
.NOTPARALLEL:

demo: build
	CPU_NUM_DEVICES=2 python examples/digits.py

test: setup $(CPP_TESTS) test-python

setup: build googletest

build: build/extension/build.ninja .venv/installed
	cmake --build build/extension --parallel $(JOBS)
	cmake --install build/extension --prefix .

.venv/requirements: requirements-dev.txt constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) --requirement requirements-dev.txt --constraint constraints.txt
	touch $@

# This only links to the sources. `build` puts the extension among them.
.venv/installed: .venv/requirements pyproject.toml
	$(PIP) --no-build-isolation --no-deps --editable . --config-settings=wheel.cmake=false
	touch $@

build/extension/build.ninja: | .venv/requirements
	cmake -S . -B $(@D) $(CMAKE_OPTIONS)

googletest:
	@echo '#include <gmock/gmock.h>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1 || \
		$(call apt_install,libgtest-dev libgmock-dev)

build/%/build.ninja: | .venv/requirements googletest
	cmake -S . -B $(@D) $(CMAKE_OPTIONS) -DLOCKSTEP_TESTS=ON -DLOCKSTEP_SANITIZE=$(SANITIZE_$*)

SANITIZE_thread := thread
SANITIZE_address := address,undefined

$(CPP_TESTS): test-%: build/%/build.ninja
	cmake --build build/$* --parallel $(JOBS)
	ctest --test-dir build/$* --output-on-failure

test-python: build
	python -m pytest

# These two compare with CPU eager at length, and print the figures that docs/ops.md shows.
opinfo: build
	cd tests && python -m opinfo

models: build
	cd tests && python published_models.py

# Prints the tables of docs/performance.md, and draws its chart.
bench: build
	$(PIP) --requirement benchmarks/requirements.txt --constraint constraints.txt
	@command -v mpicc >/dev/null || $(call apt_install,libopenmpi-dev openmpi-bin)
	python benchmarks/compare.py --chart docs/step_times.svg $(BENCH_OPTIONS)

# For the torch in .venv, and for its Python. The options are `build`'s, so that ccache serves both.
wheel: .venv/requirements
	CXX=c++ python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist . \
		--config-settings=cmake.define.LOCKSTEP_WERROR=ON

test-install: wheel
	python tests/installs.py $(INSTALL_OPTIONS)

# This installs nothing. $(PYTHON) needs torch, expecttest, torchvision and CUDA's plugin.
REFERENCE ?= cuda
OPINFO_OPTIONS ?= --samples 4
test-gpu: export PJRT_DEVICE = CUDA
test-gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
test-gpu:
	cmake -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release -DPJRT_INCLUDE=$(PJRT_INCLUDE) \
		-DPython_EXECUTABLE=$$(command -v $(PYTHON))
	cmake --build build/gpu --parallel $(JOBS)
	cmake --install build/gpu --prefix .
	$(PYTHON) benchmarks/on_gpu.py --reference $(REFERENCE) $(BENCH_OPTIONS)
	cd tests && $(PYTHON) -m opinfo --reference $(REFERENCE) $(OPINFO_OPTIONS)

lint: build/extension/build.ninja build/cpp/build.ninja
	ruff check
	ruff format --check
	mypy
	@clang-format --dry-run --Werror $(CPP_FILES)
	@printf '%s\n' $(filter csrc/%.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/extension
	@printf '%s\n' $(filter tests/%.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/cpp

format: .venv/requirements
	ruff check --fix-only
	ruff format
	@clang-format -i $(CPP_FILES)

clean:
	rm -rf build dist torch_xla/*.so torch_xla/_built_for.py
