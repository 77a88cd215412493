# Each goal installs what it needs on Debian 12, then does its work.
#
#   make demo     build, install into .venv, and compare with PyTorch on the best device
#   make test     the tests; or one part: test-cpp, test-python, test-jax, test-julia,
#                 test-install, test-fuzz, test-address (with the undefined-behaviour sanitizer)
#   make lint     clang-format, ruff, mypy and clang-tidy; `make format` applies the first two
#   make ci       lint and test side by side, abridged, with the GPU kernels compiled
#   make test-long  over an hour more; or one part: test-unabridged (what ci leaves out), test-neon,
#                 test-thread, test-fuzz-long, test-properties, test-newest-torch, test-emulated,
#                 test-transformers, test-toolchains, test-wheel, test-newest-jax, test-julia-package
#   make bench-jax, make bench-julia  time those bindings beside their languages' own functions
#   make wheel    the release in dist/: an sdist, and from it a manylinux_2_28 wheel for every card
#   make dev      a build for working on the library, used in place
#   make clean    remove the builds, and keep .venv

HAS_GPU := $(shell scripts/find-cuda.sh cards)$(wildcard /dev/nvidiactl)
OLD_DRIVER := $(filter 12.%,$(shell scripts/find-cuda.sh driver))

VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)
# AUTO builds the GPU kernels if there is a GPU or an nvcc. Like ON, it fetches nvcc if none will do.
CUDA ?= $(or $(ATTENTILE_CUDA),AUTO)
CARDS ?= $(or $(ATTENTILE_CUDA_CARDS),$(if $(HAS_GPU),native,80$(COMMA)90))
# On PyPI, 2.10 is the last PyTorch for CUDA 12.
TORCH ?= torch==$(if $(OLD_DRIVER),2.10,2.11).*
JAX ?= jax$(if $(HAS_GPU),[cuda$(if $(OLD_DRIVER),12,13)])
# If set, the costliest Python tests are left out. Without a GPU to run them, kernels are also
# compiled for one architecture, and not for float16.
ABRIDGED ?=
# A file that gets the time of every command, by goal.
TIMES ?=
# For test-long.
SEEDS ?= 2000
FUZZ_SECONDS ?= 900
OLDEST_TRANSFORMERS := transformers==5.17.*

COMMA := ,
override BUILD := $(abspath $(BUILD))
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
PIP_INSTALL := flock $(BIN) $(PIP) install --progress-bar off
CHECKED := -DATTENTILE_WERROR=ON -DATTENTILE_TESTS=ON
KERNELS := -DATTENTILE_CUDA_CARDS=$(CARDS) \
	-DATTENTILE_CUDA_DEVELOPMENT=$(if $(ABRIDGED),$(if $(HAS_GPU),OFF,ON),OFF)
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING
CONFIGURE_EMULATOR = cmake -S tests/emulator -G Ninja --log-level=WARNING \
	$(if $(CUDACXX),-DCUDAToolkit_ROOT=$(dir $(CUDACXX))..)
CTEST := ctest --no-tests=error --verbose --test-dir
FUZZ := $(BUILD)/address/tests/fuzz/attentile_fuzzer -max_len=320 -len_control=0 -timeout=60 \
	-verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$(BUILD)/
SOURCES = $(shell find bindings include src tests examples -type f -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')

BUILD_PACKAGES := g++ cmake ninja-build ccache python3-venv
TEST_PACKAGES := libgtest-dev git pkgconf python3-dev
SANITIZER_PACKAGES := clang-22 libclang-rt-22-dev llvm-22
OLD_COMPILER_PACKAGES := g++-11 clang-14
LINT_PACKAGES := clang-format clang-tidy-22
ifneq ($(shell uname -m),aarch64)
NEON_PACKAGES := g++-aarch64-linux-gnu qemu-user googletest
endif

# Packages are installed without bytecode, so without its cache every import would compile PyTorch.
unexport PYTHONDONTWRITEBYTECODE
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Lets a build of a copy of the checkout reuse this one's objects.
export CCACHE_BASEDIR := $(CURDIR)
# pip and CMake would choose different names for the one compiler, which ccache tells apart.
export CXX

NVCC_12 := $(BUILD)/nvcc-12/bin/nvcc
NVCC_13 := $(BUILD)/nvcc/nvidia/cu13/bin/nvcc
ifndef CUDACXX
export CUDACXX := $(shell ATTENTILE_CUDA=$(CUDA) scripts/find-cuda.sh nvcc 2> /dev/null || \
	echo $(if $(OLD_DRIVER),$(NVCC_12),$(NVCC_13)))
endif
FETCHED_NVCC := $(filter $(NVCC_12) $(NVCC_13),$(CUDACXX))

# Debian has no Julia, so it comes from conda-forge.
OLDEST_JULIA := $(BUILD)/julia-1.10/bin/julia
NEWEST_JULIA := $(BUILD)/julia-1.12/bin/julia
JULIA ?= $(or $(shell command -v julia || true),$(OLDEST_JULIA))
FETCHED_JULIA := $(filter $(OLDEST_JULIA) $(NEWEST_JULIA),$(JULIA))
HAS_JULIA := $(shell for each in $(JULIA) micromamba mamba conda; do command -v $$each || true; done)
RUN_JULIA := ATTENTILE_LIBRARY=$(BUILD)/wheel/libattentile.so JULIA_DEPOT_PATH=$(BUILD)/julia-depot: \
	$(JULIA) --startup-file=no --project=bindings/julia

.PHONY: demo wheel ci ci-packages test lint lint-python lint-cpp format dev clean checked-wheel address-build
.PHONY: test-cpp test-python test-install test-address test-fuzz
.PHONY: test-long test-unabridged test-neon test-thread test-toolchains test-wheel
.PHONY: test-fuzz-long test-properties test-newest-torch test-emulated test-transformers
.PHONY: test-jax test-newest-jax bench-jax jax-tools test-julia test-julia-package bench-julia
.PHONY: build-tools cpp-test-tools test-tools python-lint-tools cpp-lint-tools

# $(call install_requirements,EXTRA): what the package's build and that extra need, without the package.
install_requirements = $(BIN)/python scripts/requirements.py $(1) > $(BUILD)/$(1).txt && \
	$(PIP_INSTALL) --no-compile '$(TORCH)' -r $(BUILD)/$(1).txt | \
	sed '/^Requirement already satisfied/d'

# $(call install_wheel,CMAKE OPTIONS)
define install_wheel
rm -rf $(BUILD)/dist
CMAKE_ARGS='-DATTENTILE_CUDA=$(CUDA) $(KERNELS) $(1)' SKBUILD_BUILD_DIR=$(BUILD)/wheel \
	$(PIP) wheel --verbose --no-deps --no-build-isolation --wheel-dir $(BUILD)/dist .
$(PIP_INSTALL) --quiet --no-deps --force-reinstall $(BUILD)/dist/*.whl
endef

# $(call run_pytest,PYTHON). A thread that spins while it waits would slow the other processes.
run_pytest = env -u ATTENTILE_LIBRARY -u PYTHONPATH OMP_WAIT_POLICY=PASSIVE \
	$(1) -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

# $(call run_tidy,BUILD FOLDER,PATTERN OF THE FILES)
run_tidy = run-clang-tidy-22 -quiet -hide-progress -j $(JOBS) -p $(BUILD)/$(1) $(TIDY_OPTIONS) \
	'$(2)' 2>&1 | sed -E '/^[0-9]+ warnings? generated/d'

# $(call build_sanitized,FOLDER,SANITIZERS,TARGETS). Optimising would cost more time than it saves.
define build_sanitized
scripts/install-packages.sh $(SANITIZER_PACKAGES)
CC=clang-22 CXX=clang++-22 $(CONFIGURE) -B $(BUILD)/$(1) -DATTENTILE_CUDA=OFF -DATTENTILE_TESTS=ON \
	-DATTENTILE_SANITIZE=$(2) -DCMAKE_BUILD_TYPE=None
cmake --build $(BUILD)/$(1) --target $(3)
endef

SHELL = $(strip $(and $(TIMES),$@,scripts/timed.sh $(TIMES) $(notdir $@)) bash)
.SHELLFLAGS := -o pipefail -c

demo: build-tools $(FETCHED_NVCC)
	$(call install_requirements,bench)
	$(call install_wheel,-DATTENTILE_WERROR=OFF -DATTENTILE_TESTS=OFF)
	$(BIN)/python -m attentile demo

wheel: build-tools
	$(PIP_INSTALL) --quiet 'auditwheel>=6' 'build>=1.2' patchelf
	PATH=$(BIN):$$PATH scripts/build-release.sh $(BUILD)/release dist

# Each goal uses every core while it compiles. Running two at once fills their serial stretches.
ci: ci-packages
	$(MAKE) --jobs=2 --output-sync=target CUDA=ON ABRIDGED=1 test-python lint test

ci-packages:
	scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES) $(SANITIZER_PACKAGES) \
		$(LINT_PACKAGES)

test: test-address test-fuzz test-cpp test-python test-jax test-install $(if $(HAS_JULIA),test-julia)
ifeq ($(HAS_JULIA),)
	@echo 'Skipped test-julia, which needs julia, micromamba, mamba or conda on the PATH.'
endif

# The one build with CUDA: the C++ tests come from the wheel's own objects.
checked-wheel: test-tools $(FETCHED_NVCC)
	$(call install_wheel,$(CHECKED))

test-cpp: checked-wheel
	$(CTEST) $(BUILD)/wheel

test-python: checked-wheel
	$(call run_pytest,$(BIN)/python) $(if $(ABRIDGED),-m 'not long and not large') tests/python

# In one process, since each would have to import JAX.
test-jax: checked-wheel jax-tools
	$(call run_pytest,$(BIN)/python) --numprocesses 0 $(if $(ABRIDGED),-m 'not long') tests/jax

# Without PyTorch, and on a later Python than Debian's, which the newest JAX needs.
test-newest-jax: checked-wheel
	rm -rf $(BUILD)/newest-jax
	scripts/install-conda-packages.sh $(BUILD)/newest-jax python=3.12 pip
	$(BUILD)/newest-jax/bin/pip install --quiet --no-compile '$(JAX)' pytest pytest-xdist
	$(BUILD)/newest-jax/bin/pip install --quiet --no-deps $(BUILD)/dist/*.whl
	$(call run_pytest,$(BUILD)/newest-jax/bin/python) tests/jax

bench-jax: checked-wheel jax-tools
	env -u ATTENTILE_LIBRARY -u PYTHONPATH $(BIN)/python bindings/jax/benchmark.py

# Most of the time goes into compiling the tests, so they are not optimised.
test-julia: checked-wheel $(FETCHED_JULIA)
	$(RUN_JULIA) --optimize=0 --threads=2 --depwarn=error bindings/julia/test/runtests.jl

test-julia-package: build-tools $(NEWEST_JULIA)
	scripts/check-julia-package.sh $(NEWEST_JULIA)

bench-julia: checked-wheel $(FETCHED_JULIA)
	$(RUN_JULIA) --threads=$(JOBS) bindings/julia/benchmark/attention.jl

test-install: checked-wheel
	scripts/check-python-install.sh $(BIN)/python $(BUILD)/dist/*.whl
	scripts/check-cmake-install.sh $(BUILD)/cpu-only

test-neon: cpp-test-tools
ifndef NEON_PACKAGES
	@echo 'test-cpp runs the NEON kernels on this machine.'
else
	scripts/install-packages.sh $(NEON_PACKAGES)
	$(CONFIGURE) -B $(BUILD)/neon --toolchain cmake/aarch64-qemu.cmake -DATTENTILE_CUDA=OFF $(CHECKED)
	cmake --build $(BUILD)/neon
	$(CTEST) $(BUILD)/neon
endif

address-build: cpp-test-tools
	$(call build_sanitized,address,address$(COMMA)undefined,attentile_tests attentile_fuzzer)

test-address: address-build
	$(CTEST) $(BUILD)/address --tests-regex googletest

# To repeat a failure, give the fuzzer the file that it names.
test-fuzz: address-build
	$(FUZZ) -seed=1 -runs=20000

test-fuzz-long: address-build
	mkdir -p $(BUILD)/corpus
	$(FUZZ) -max_total_time=$(FUZZ_SECONDS) $(BUILD)/corpus

# Every instruction set shares out its work in the same way, so one of them is enough.
test-thread: export GTEST_FILTER := -*baseline*:*avx512*
test-thread: cpp-test-tools
	$(call build_sanitized,thread,thread,attentile_tests)
	$(CTEST) $(BUILD)/thread --tests-regex googletest

test-long: test-unabridged test-neon test-thread test-fuzz-long test-properties test-newest-torch \
	test-emulated test-transformers test-toolchains test-wheel test-newest-jax test-julia-package

test-unabridged:
	$(MAKE) CUDA=ON CARDS=all ABRIDGED= test-cpp test-python test-jax lint-cpp \
		TIDY_OPTIONS='$(addprefix -extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=40000)'

test-toolchains: test-tools
	scripts/install-packages.sh $(OLD_COMPILER_PACKAGES)
	scripts/check-toolchains.sh $(BIN)/python $(BUILD)/toolchains

test-wheel: wheel test-tools
	scripts/check-python-install.sh $(BIN)/python dist/*.whl
	scripts/check-old-runtime.sh $(BIN)/python $(BUILD)/release dist/*.whl

test-properties: export ATTENTILE_TEST_SEEDS := $(SEEDS)
test-properties: checked-wheel
	$(call run_pytest,$(BIN)/python) --dist worksteal -k random

# In an empty environment, where pip chooses every dependency as it would for a user.
test-newest-torch: checked-wheel
	python3 -m venv --clear $(BUILD)/newest
	$(BUILD)/newest/bin/pip install --progress-bar off --no-compile "$$(echo $(BUILD)/dist/*.whl)[test]"
	cd / && env -u ATTENTILE_LIBRARY -u PYTHONPATH $(BUILD)/newest/bin/python -m attentile demo
	$(call run_pytest,$(BUILD)/newest/bin/python) tests/python

# Every type of model, on the installed release of transformers and then on the oldest supported.
# The newer hub client's pytest plugin cannot load beside the older client.
test-transformers: export ATTENTILE_TEST_ALL_MODELS := 1
test-transformers: checked-wheel
	$(call run_pytest,$(BIN)/python) --dist worksteal tests/python/integrations/test_transformers_*.py
	rm -rf $(BUILD)/oldest
	$(PIP_INSTALL) --quiet --no-compile --target $(BUILD)/oldest '$(OLDEST_TRANSFORMERS)'
	$(call run_pytest,PYTHONPATH=$(BUILD)/oldest $(BIN)/python) --dist worksteal \
		-p no:huggingface_hub tests/python/integrations/test_transformers_*.py

# The GPU kernels on the host. It needs the CUDA toolkit's headers, so pass CUDA=ON without nvcc.
test-emulated: checked-wheel
	$(CONFIGURE_EMULATOR) -B $(BUILD)/emulator
	cmake --build $(BUILD)/emulator --target attentile attentile_torch attentile_jax
	$(call run_pytest,ATTENTILE_LIBRARY=$(BUILD)/emulator/libattentile.so $(BIN)/python) \
		--dist worksteal -m gpu tests/python
	$(call run_pytest,ATTENTILE_LIBRARY=$(BUILD)/emulator/libattentile.so $(BIN)/python) \
		-m gpu tests/jax

lint: lint-python lint-cpp

lint-python: python-lint-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-cpp: cpp-lint-tools $(FETCHED_NVCC)
	@clang-format --dry-run --Werror $(SOURCES)
	$(CONFIGURE) -B $(BUILD)/lint -DATTENTILE_CUDA=$(CUDA) -DATTENTILE_TESTS=ON \
		-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	$(call run_tidy,lint,\.c(pp)?$$)
ifneq ($(CUDACXX),)
	$(CONFIGURE_EMULATOR) -B $(BUILD)/lint-emulator -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(call run_tidy,lint-emulator,/tests/emulator/.*\.cpp$$)
endif

format: python-lint-tools cpp-lint-tools
	@clang-format -i $(SOURCES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

dev: test-tools $(FETCHED_NVCC)
	$(CONFIGURE) -B $(BUILD)/dev -DATTENTILE_CUDA=$(CUDA) -DATTENTILE_CUDA_CARDS=$(CARDS) $(CHECKED)
	cmake --build $(BUILD)/dev
	@echo 'The C++ tests: $(BUILD)/dev/tests/cpp/attentile_tests. For Python:'
	@echo '  export ATTENTILE_LIBRARY=$(BUILD)/dev/libattentile.so PYTHONPATH=$(CURDIR)/python'

clean:
	rm -rf $(BUILD)

build-tools:
	scripts/install-packages.sh $(BUILD_PACKAGES)
	test -x $(BIN)/pip || python3 -m venv $(VENV)
	mkdir -p $(BUILD)

cpp-test-tools: build-tools
	scripts/install-packages.sh $(TEST_PACKAGES)

test-tools: cpp-test-tools
	$(call install_requirements,test)

# The test extra has brought JAX for the CPU.
jax-tools: test-tools
	$(if $(HAS_GPU),$(PIP_INSTALL) --quiet --no-compile '$(TORCH)' '$(JAX)')

cpp-lint-tools: cpp-test-tools
	scripts/install-packages.sh $(LINT_PACKAGES)

python-lint-tools: test-tools
	$(call install_requirements,dev)

# If it cannot be fetched, the search says what is wrong with this machine's own.
$(NVCC_12): | build-tools
	scripts/install-conda-packages.sh $(BUILD)/nvcc-12 cuda-nvcc-impl=12.9 || \
		CUDACXX= ATTENTILE_CUDA=ON scripts/find-cuda.sh nvcc

$(BUILD)/julia-%/bin/julia:
	scripts/install-conda-packages.sh $(BUILD)/julia-$* julia=$*

# Wheels hold no links, and the emulator's CMake project finds a toolkit by these.
$(NVCC_13): | build-tools
	$(PIP_INSTALL) --upgrade --target $(BUILD)/nvcc --requirement scripts/nvcc-wheels.txt
	ln -sfn lib $(@D)/../lib64
	ln -sf libcudart.so.13 $(@D)/../lib/libcudart.so
