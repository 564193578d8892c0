.DEFAULT_GOAL := help
.PHONY: help demo test test-libfabrics test-python test-nixl test-vllm test-callers test-verbs install wheel check-wheel lint check-api check-packages soft-efa check-soft-efa check-kubernetes check-prometheus clean
# Every target begins with set-up, and two of those must not run at once.
.NOTPARALLEL:
ARCH := $(shell uname -m)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s%s\n", $$1, $$2 }' Makefile

demo: ## Install what is missing and run the benchmark; needs no GPU and no EFA
	@scripts/setup.sh rust soft-efa
	@scripts/demo.sh

test: ## Install what is missing and run the tests
	@scripts/setup.sh rust soft-efa tools c python nixl
	@scripts/test.sh
	@scripts/test-c.sh
	@scripts/install-wheel.sh
	@scripts/test-python.sh
	@scripts/test-nixl.sh

test-libfabrics: ## Install each libfabric from 2.3 on, and run the engine's EFA tests on each
	@scripts/setup.sh rust soft-efa libfabrics
	@scripts/test-libfabrics.sh

test-python: ## Run only the tests of the Python package
	@scripts/setup.sh rust soft-efa python
	@scripts/install-wheel.sh
	@scripts/test-python.sh

test-nixl: ## Run only the tests of the back end for NIXL
	@scripts/setup.sh rust soft-efa python nixl
	@scripts/install-wheel.sh
	@scripts/test-nixl.sh

test-vllm: ## Install vLLM and a small model (3 GB), and run real servers on the CPU
	@scripts/setup.sh rust soft-efa python nixl vllm
	@scripts/test-vllm.sh

test-callers: ## Install SGLang, LMCache and checkpoint-engine, and run their classes over fanrail
	@scripts/setup.sh rust soft-efa python nixl callers
	@scripts/test-callers.sh

test-verbs: ## Unpack QEMU and a kernel, and run the engine's tests between two guests on Soft-RoCE
	@scripts/setup.sh rust verbs
	@scripts/test-verbs.sh

install: ## Install the C and C++ library in PREFIX (default /usr/local), under DESTDIR
	@scripts/setup.sh rust
	@scripts/install-c.sh

wheel: ## Build the Python wheel in target/wheels; ARCH=aarch64 or x86_64 builds for the other one
	@scripts/setup.sh rust python manylinux-$(ARCH)
	@scripts/release-wheel.sh $(ARCH)

check-wheel: wheel ## Run that wheel on glibc 2.28, or under QEMU for the other ARCH
	@scripts/setup.sh wheel-runner-$(ARCH)
	@scripts/check-wheel.sh $(ARCH)

lint: ## Check the Rust, Python and shell sources
	@scripts/setup.sh rust linters
	@scripts/lint.sh

check-api: ## Compare the public surfaces with api/; ADD=1 records the changes
	@scripts/setup.sh rust linters
	@scripts/check-api.sh

check-packages: ## Install the last commit in each way, outside the checkout, and run it
	@scripts/setup.sh rust c python nixl
	@scripts/check-packages.sh

soft-efa: ## Set up the emulated EFA device, for scripts/with-soft-efa
	@scripts/setup.sh soft-efa
	@scripts/with-soft-efa true

check-soft-efa: soft-efa ## Run the emulated device's own checks
	@$(MAKE) -s -C tools/soft-efa tools OUT="$(CURDIR)/build/soft-efa"
	@LD_LIBRARY_PATH="$(CURDIR)/build/libfabric/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
		sh tools/soft-efa/test/check.sh "$(CURDIR)/build/soft-efa"

check-kubernetes: ## Apply the manifests of deploy/ to a real API server and scheduler
	@scripts/setup.sh kubernetes
	@scripts/check-kubernetes.sh

check-prometheus: ## Have a real Prometheus scrape two engines
	@scripts/setup.sh rust prometheus
	@scripts/check-prometheus.sh

clean: ## Remove build/ and target/; system packages stay
	rm -rf build target
