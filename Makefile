# Everything is installed into .venv and built in build/. Needs Python, a C++20 compiler and make.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip --quiet --disable-pip-version-check
STAMP := $(VENV)/stamps
SOURCES := CMakeLists.txt $(shell find cmake include python src -name __pycache__ -prune -o -type f -print)
HAS_NVCC := $(shell command -v $(or $(CUDACXX),nvcc))
HAS_GPU := $(if $(HAS_NVCC),$(shell nvidia-smi -L 2>/dev/null | grep GPU))

# The dependency groups of pyproject.toml, for $(call groups,NAME...).
groups = $(addprefix $(STAMP)/group-,$(1))
CONFIGURE_TESTS := cmake -G Ninja --log-level=NOTICE -DPython_EXECUTABLE=$(VENV)/bin/python \
	-DRK_CUDA=OFF -DRK_TESTS=ON
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

.PHONY: demo test bench wheel lint sanitize sanitize-cuda fuzz clean
.NOTPARALLEL:
.SECONDARY:

demo: $(STAMP)/ropekit $(if $(HAS_GPU),$(call groups,gpu))
	@ropekit demo

test: $(STAMP)/ropekit $(call groups,test)
	cmake -DRK_TESTS=ON --log-level=NOTICE build/python
	cmake --build build/python
	ctest --test-dir build/python --output-on-failure --no-tests=error
	OMP_NUM_THREADS=1 python -m pytest -n auto --maxprocesses 8

bench: $(STAMP)/ropekit $(call groups,bench)
	python -m benchmarks fused --plot build/fused.png

# auditwheel gives it the oldest manylinux tag that this machine's C and C++ libraries allow.
wheel: $(call groups,build wheel)
	rm -rf build/wheel
	$(PIP) wheel --no-build-isolation --config-settings build-dir=build/python --no-deps -w build/wheel .
	auditwheel repair --wheel-dir dist build/wheel/*.whl

lint: $(STAMP)/ropekit $(call groups,lint test)
	ruff check .
	ruff format --check .
	mypy
	git ls-files '*.h' '*.hpp' '*.c' '*.cc' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	cmake -DRK_TESTS=ON --log-level=NOTICE build/python
	run-clang-tidy.py -quiet -p build/python '^$(CURDIR)/(src|tests|examples)/.*\.cc$$'

sanitize: $(call groups,build)
	$(CONFIGURE_TESTS) -B build/address -DRK_SANITIZE=address,undefined,float-cast-overflow
	cmake --build build/address
	ctest --test-dir build/address --output-on-failure --no-tests=error
	$(CONFIGURE_TESTS) -B build/thread -DRK_SANITIZE=thread
	cmake --build build/thread --target api_tests
	ctest --test-dir build/thread --output-on-failure --no-tests=error -R Threads

# Needs a GPU.
sanitize-cuda: $(STAMP)/ropekit $(call groups,test)
	compute-sanitizer --tool memcheck --error-exitcode 1 python -m tests.sanitize
	compute-sanitizer --tool racecheck --error-exitcode 1 python -m tests.sanitize

# Needs clang 15 or later, with libFuzzer.
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 600
fuzz: $(call groups,build)
	CXX=$(FUZZ_CXX) $(CONFIGURE_TESTS) -B build/fuzz -DRK_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target fuzz_api
	mkdir -p build/fuzz/corpus
	cd build/fuzz && tests/cpp/fuzz_api -max_total_time=$(FUZZ_SECONDS) \
		-max_len=512 -len_control=0 -timeout=25 corpus

clean:
	rm -rf build $(VENV)

$(STAMP)/venv:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	@mkdir -p $(STAMP) && touch $@

$(STAMP)/group-%: pyproject.toml $(STAMP)/venv
	$(PIP) install --group $*
	@touch $@

$(STAMP)/ropekit: $(SOURCES) $(call groups,build)
	@echo "Building ropekit $(if $(HAS_NVCC),for the CPU and CUDA,for the CPU only: nvcc was not found). This takes a few minutes the first time."
	$(PIP) install --no-build-isolation --config-settings build-dir=build/python .
	@touch $@
