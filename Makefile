VENV := .venv
BIN := $(VENV)/bin

# One set of flags for every build, so that each reuses the last one's dependencies.
CARGO_FLAGS := --locked --workspace --features rollick/cuda-emulator

# Tests often wait, so even 2 cores keep 3 workers busy. A file stays on one worker, with its servers.
# Sorting files by their count of tests would leave the slowest for last.
PYTEST_WORKERS := -n 3 --dist loadfile --no-loadscope-reorder

PINNED_NVRTC = $(shell sed -n 's/^nvidia-cuda-nvrtc==\([0-9]*\.[0-9]*\).*/\1/p' tests/requirements.txt)

.PHONY: test browser develop package lint format gpu-bundle

# The tests compile the kernels with the NVRTC from PyPI. `auto` must mean the CPU in them.
# The tests in needs_cpu and needs_gpu take their own kind of device, and run only with that kind.
test: export LD_LIBRARY_PATH = $(shell echo $(CURDIR)/$(VENV)/lib/python*/site-packages/nvidia/cu13/lib)
test: export ROLLICK_REQUIRE_NVRTC = 1
test: export CUDA_VISIBLE_DEVICES =
test: lint develop browser $(VENV)/transformers4 $(VENV)/verl $(VENV)/nvrtc13.0
	ROLLICK_NVRTC_VERSION=$(PINNED_NVRTC) cargo test $(CARGO_FLAGS) -- --skip needs_gpu::
	ROLLICK_NVRTC_VERSION=13.0 LD_LIBRARY_PATH=$(CURDIR)/$(VENV)/nvrtc13.0/nvidia/cu13/lib cargo test $(CARGO_FLAGS) --lib -- driver::nvrtc::
	ROLLICK_TEST_MODEL=hybrid cargo test $(CARGO_FLAGS) --test engine -- details:: guides:: control:: handoff:: weights:: --skip needs_gpu::
	ROLLICK_TEST_PRECISION=fast ROLLICK_TEST_SPECULATION=always cargo test $(CARGO_FLAGS) --test engine -- --skip needs_gpu::
	ROLLICK_TEST_PRECISION=fast ROLLICK_TEST_MODEL=hybrid cargo test $(CARGO_FLAGS) --test engine -- control:: handoff:: weights:: --skip needs_gpu::
	ROLLICK_TEST_SPECULATION=always ROLLICK_TEST_MODEL=mixture cargo test $(CARGO_FLAGS) --test engine -- details:: guides:: control:: handoff:: weights:: --skip needs_gpu::
	ROLLICK_TEST_SPECULATION=always-wrong cargo test $(CARGO_FLAGS) --test engine -- adapters:: control:: handoff::
	ROLLICK_TEST_DEVICE=cuda-emulator cargo test $(CARGO_FLAGS) --test engine -- --skip needs_cpu::
	ROLLICK_TEST_DEVICE=cuda-emulator:reverse cargo test $(CARGO_FLAGS) --test engine -- --skip needs_cpu::
	for model in mixture hybrid; do for device in cuda-emulator cuda-emulator:reverse; do \
		ROLLICK_TEST_MODEL=$$model ROLLICK_TEST_DEVICE=$$device \
		cargo test $(CARGO_FLAGS) --test engine -- control:: handoff:: weights:: || exit; \
	done; done
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not gpu and not slow" $(PYTEST_WORKERS)

# Makes `import rollick` in the venv find this tree and its debug build. With --all-targets, the
# build shares every dependency with `cargo test`.
develop: $(VENV)/installed
	cargo build $(CARGO_FLAGS) --all-targets
	ln -sf $(abspath $(or $(CARGO_TARGET_DIR),target))/debug/librollick_native.so python/rollick/_native.abi3.so
	echo $(CURDIR)/python > $$(echo $(VENV)/lib/python*/site-packages)/rollick.pth

# The tests of the report page take a Chromium or Chrome on PATH. If there is none, root gets Debian's
# and anyone else Playwright's own.
browser: $(VENV)/installed
	@command -v chromium || command -v google-chrome || command -v chromium-browser || \
	if [ "$$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq -o DPkg::Lock::Timeout=300 --no-install-recommends chromium fonts-dejavu-core; \
	else \
		$(BIN)/playwright install --only-shell chromium; \
	fi

package: $(VENV)/installed
	$(BIN)/maturin build --release --out dist

lint: $(VENV)/installed
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

gpu-bundle: $(VENV)/installed
	$(BIN)/python bench/make_bundle.py

format: $(VENV)/installed
	cargo fmt --all
	$(BIN)/ruff format

$(VENV)/installed: tests/requirements.txt
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement $<
	touch $@

$(VENV)/transformers4: tests/requirements-transformers4.txt $(VENV)/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ --requirement $<
	touch $@

$(VENV)/nvrtc13.0: tests/requirements-nvrtc13.0.txt $(VENV)/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ --requirement $<
	touch $@

$(VENV)/verl: tests/requirements-verl.txt $(VENV)/installed
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --no-deps --target $@ --requirement $<
	touch $@

# Rollick against other CPU engines. `make bench BENCH_FLAGS=--help` lists the options.
.PHONY: bench
bench: $(VENV)/installed
	cargo build --locked --release
	$(BIN)/python bench/compare_peers.py $(BENCH_FLAGS)

# The accuracy tests of the published models with over a billion parameters.
.PHONY: test-large
test-large: develop
	ROLLICK_TEST_LARGE_MODELS=1 $(BIN)/pytest -s tests/test_accuracy.py -k large
	ROLLICK_TEST_LARGE_MODELS=1 $(BIN)/pytest -s tests/test_constrained.py -k parse

# The Python tests that no emulator can stand in for.
.PHONY: test-gpu
test-gpu: develop
	ROLLICK_TEST_DEVICE=cuda $(BIN)/pytest -m gpu tests/python/test_gpu_*.py

# Whole GRPO runs of verl's trainers, on CPUs.
.PHONY: test-verl-training
test-verl-training: develop $(VENV)/verl
	ROLLICK_TEST_VERL_TRAINING=1 $(BIN)/pytest -s tests/python/test_verl.py -k trains

# Load and faults on a prefill/decode pair. `make soak SOAK_FLAGS=--help` lists the options.
.PHONY: soak
soak: develop
	PYTHONPATH=tests $(BIN)/python -m soak $(SOAK_FLAGS)

# The CPU kernels on 64-bit Arm. It needs that Rust target, qemu-user and gcc-aarch64-linux-gnu.
.PHONY: test-neon
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER = aarch64-linux-gnu-gcc
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER = qemu-aarch64 -L /usr/aarch64-linux-gnu
test-neon:
	cargo test --locked --package rollick-cpu --target aarch64-unknown-linux-gnu $(NEON_FLAGS) -- --nocapture

# A step's launches and blocks at real shapes, and the KV bytes that attention fetches.
.PHONY: gpu-counts
gpu-counts:
	cargo test $(CARGO_FLAGS) --lib counts:: -- --nocapture --test-threads=1
