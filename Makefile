# Every target sets up what it needs in .venv and build/, and redoes only what has changed. What a
# clone at another path can reuse is kept in $(CACHE), keyed on content.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lockstep
JOBS ?= $(shell nproc)

export PATH := $(VENV)/bin:$(PATH)
# Without cached bytecode, every rank compiles torch's Python again.
unexport PYTHONDONTWRITEBYTECODE
export CCACHE_DIR ?= $(CACHE)/ccache
export CCACHE_BASEDIR := $(CURDIR)
# The first two let ccache take a precompiled header. The others let it take a file that was just
# cloned or installed; it still compares the contents.
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
export CCACHE_NOHASHDIR := 1
# A miss then costs no extra run of the preprocessor.
export CCACHE_DEPEND := 1
export UV_CACHE_DIR ?= $(CACHE)/uv
export MYPY_CACHE_DIR ?= $(CACHE)/mypy

INSTALL := uv pip install --quiet --python $(VENV)/bin/python --constraint constraints.txt
CMAKE_OPTIONS := -G Ninja -DCMAKE_BUILD_TYPE=Release -DLOCKSTEP_WERROR=ON \
	-DPython_EXECUTABLE=$(VENV)/bin/python
CPP_FILES = $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h')
# Runs a command, and prints and records how long that stage took.
STAGE := @.ci/stage

.PHONY: demo test setup build build-tests test-cpp test-python test-op test-clients opinfo fuzz \
	models bench bench-quick wheel check-gpu-programs test-gpu test-install lint lint-style lint-types lint-cpp format \
	clean clean-caches
# Each stage fills the cores by itself.
.NOTPARALLEL:

demo: build
	CPU_NUM_DEVICES=2 python examples/digits.py

test: setup test-cpp test-python

setup: build build-tests

build: build/extension/build.ninja .venv/installed
	$(STAGE) "build the extension" cmake --build build/extension --parallel $(JOBS)
	@cmake --install build/extension --prefix . >/dev/null

build-tests: build/tests/build.ninja
	$(STAGE) "build the C++ tests" cmake --build build/tests --parallel $(JOBS)

.venv/bin/uv:
	$(STAGE) "make .venv" sh -c '$(PYTHON) -m venv .venv && \
		.venv/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv'

.venv/requirements: requirements-dev.txt constraints.txt | .venv/bin/uv
	$(STAGE) "install packages" $(INSTALL) --requirement requirements-dev.txt
	@touch $@

# This only links to the sources. `build` puts the extension among them.
.venv/installed: .venv/requirements pyproject.toml
	$(STAGE) "link the sources" $(INSTALL) --no-build-isolation --no-deps --editable . \
		--config-settings=wheel.cmake=false
	@touch $@

build/extension/build.ninja: | .venv/requirements
	cmake -S . -B $(@D) $(CMAKE_OPTIONS)

build/tests/build.ninja: | .venv/requirements
	cmake -S . -B $(@D) $(CMAKE_OPTIONS) -DLOCKSTEP_TESTS=ON

test-cpp: build-tests
	$(STAGE) "C++ tests" ctest --test-dir build/tests --output-on-failure --parallel $(JOBS)

# One worker more than cores, since many tests mostly wait.
test-python: build
	$(STAGE) "Python tests, alone" python -m pytest -m serial $$(grep -rl mark.serial tests --include='*.py')
	$(STAGE) "Python tests" python -m pytest -m 'not serial' --numprocesses $$(($(JOBS) + 1)) \
		--maxschedchunk 1 --durations 25

# From an edit to its result: `make test-op OP=mse_loss`, where OP is a regular expression.
test-op: build
	cd tests && python -m opinfo --verbose --ops '$(or $(OP),$(error say which, as in OP=mse_loss))'

# Other people's libraries as they are, against CPU eager. Their files are not named as tests, so that
# `make test` needs none of these packages.
test-clients: build
	$(INSTALL) --requirement tests/clients/requirements.txt
	python -m pytest -rP --numprocesses $(JOBS) tests/clients/libraries.py tests/clients/families.py \
		tests/compatibility/test_frameworks.py

# These two compare with CPU eager at length, and print the figures that docs/ops.md shows.
opinfo: build
	cd tests && python -m opinfo

models: build
	cd tests && python published_models.py

# Seeded programs against CPU eager, for MINUTES in each of the three ways that a program can run.
MINUTES ?= 20
fuzz: build
	cd tests && status=0 && for way in HOST_KERNELS=0 COMPILE=always COMPILE=never; do \
		echo LOCKSTEP_$$way; env LOCKSTEP_$$way python -m fuzz --minutes $(MINUTES) $(FUZZ_OPTIONS) \
		|| status=1; done && exit $$status

# Prints the first tables of docs/performance.md, and draws its chart.
bench: build
	@command -v mpicc >/dev/null || { echo 'make bench needs Open MPI, with mpicc'; exit 1; }
	$(INSTALL) --requirement benchmarks/requirements.txt
	python benchmarks/compare.py --chart docs/step_times.svg $(BENCH_OPTIONS)

bench-quick: build
	$(STAGE) "quick benchmark" python benchmarks/compare.py --quick

# For the torch in .venv, and for its Python.
wheel: .venv/requirements
	CXX=c++ python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist . \
		--config-settings=cmake.define.LOCKSTEP_WERROR=ON

test-install: wheel
	python tests/installs.py $(INSTALL_OPTIONS)

# This needs no GPU. It puts the GPU's compiler, of about 3 GB, in the cache.
check-gpu-programs: build
	python -m torch_xla.preflight --install
	$(INSTALL) --requirement tests/clients/requirements.txt
	python -m pytest -rP --numprocesses $(JOBS) tests/gpu_programs/checks.py $(CHECK_OPTIONS)

# This installs nothing. $(PYTHON) needs torch, expecttest, torchvision and CUDA's plugin. The parts
# go from most to least valuable, each stops at its limit, and one that fails does not stop the rest.
REFERENCE ?= cuda
GPU_PARTS ?= checks jobs ops
GPU_MINUTES ?= 8
test-gpu: export PJRT_DEVICE = CUDA
test-gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
test-gpu:
	cmake -S . -B build/gpu -DCMAKE_BUILD_TYPE=Release -DPJRT_INCLUDE=$(PJRT_INCLUDE) \
		-DPython_EXECUTABLE=$$(command -v $(PYTHON))
	cmake --build build/gpu --parallel $(JOBS)
	cmake --install build/gpu --prefix .
	$(PYTHON) benchmarks/on_gpu.py --reference $(REFERENCE) --minutes $(GPU_MINUTES) $(GPU_PARTS)

lint: lint-style lint-types lint-cpp

lint-style: .venv/requirements
	$(STAGE) "ruff" sh -c 'ruff check && ruff format --check'
	$(STAGE) "clang-format" clang-format --dry-run --Werror $(CPP_FILES)

lint-types: .venv/requirements
	$(STAGE) "mypy" mypy

# Huge pages spare clang-tidy a fifth of its time.
lint-cpp: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1
lint-cpp: build/extension/build.ninja build/tests/build.ninja
	@for each in $(^D); do ninja -C $$each --quiet build.ninja >/dev/null; done
	$(STAGE) "clang-tidy" python .ci/tidy.py --passed $(CACHE)/clang-tidy --jobs $(JOBS) $(^D)

format: .venv/requirements
	ruff check --fix-only
	ruff format
	@clang-format -i $(CPP_FILES)

clean:
	rm -rf build dist $(addprefix torch_xla/_extension/,*.so _built_for.py offline)

clean-caches:
	rm -rf $(CACHE)
