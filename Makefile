# `make test` and `make demo` each install what they need on Debian 12 or 13, then run.

# Looked up by each recipe, because the script needs the packages first.
CARGO = DRIO_BUILD_DIR=$$(dbi-analyzer/build-dynamorio.sh) && export DRIO_BUILD_DIR && cargo
TARGET = $(abspath $(or $(CARGO_TARGET_DIR),target))
export PATH := $(PATH):$(or $(CARGO_HOME),$(HOME)/.cargo)/bin

.PHONY: build package test soak bench bench-kernel bench-docs demo lint kernels packages

build:
	@scripts/install-packages.sh --no-tests
	$(CARGO) build --release --locked

package: build
	scripts/package.sh $(TARGET)/release/cfxctl $(TARGET)

# Tests always unwind. With cfxctl unwinding too, its dependencies are compiled once instead of twice.
test soak demo: export CARGO_PROFILE_DEV_PANIC = unwind

test: kernels
	scripts/unpack-backports.sh
	$(CARGO) test --workspace

# The long runs, one at a time: they load the machine, and print what they measure.
soak: kernels
	scripts/install-packages.sh --soak
	$(CARGO) test --workspace --no-fail-fast -- --ignored --test-threads 1 --nocapture soak_

# docs/performance.md has the filters that ARGS takes. PROFILE=dev saves the release build.
PROFILE = release
BENCH = $(TARGET)/$(PROFILE:dev=debug)/cfx-bench --out $(TARGET)/bench
bench:
	@scripts/install-packages.sh --bench
	$(CARGO) build --profile $(PROFILE) -p cfxctl -p cfx-bench
	$(BENCH) $(ARGS)

# What the kernel's patches cost: instructions and memory in a guest, and time on this processor.
bench-kernel: kernels
	$(CARGO) run -p cfx-kernel-patch
	kernel-patch/native/run.sh added_work

bench-docs:
	$(BENCH) publish docs

# Builds cfxctl as `make test` does, so that nothing is compiled again after it.
demo: export CFXCTL = $(TARGET)/debug/cfxctl
demo: packages
	$(CARGO) test --workspace --no-run --test local
	examples/ladder/demo.sh
	examples/signing-service/demo.sh

lint: packages
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	find . -name target -prune -o -name '*.sh' -exec shellcheck --external-sources .ci/run {} +
	kernel-patch/check-series.sh

# These come first, so that no test spends its time waiting for them.
kernels: packages
	images/build-kernel.sh
	images/build-kernel.sh --unpatched
	images/build-firmware.sh
	kernel-patch/build-selftests.sh

packages:
	@scripts/install-packages.sh
