# Every target sets up what it needs. `make PYTHON=python3.13 test` picks the interpreter.
PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS := .venv-frameworks/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

EXTENSION := server/carpool_server/transports/compiled/_front.abi3.so
CRATE := $(addprefix server/front/,Cargo.toml Cargo.lock build.rs) \
	$(shell find server/front/src -name '*.rs')

export ORT_DISABLE_TELEMETRY := 1
# Every install shares it, so that the crate is built once.
export CARGO_TARGET_DIR ?= $(CURDIR)/build/front

.PHONY: serve demo test test-rust test-frameworks test-install test-kserve test-clients test-perf-analyzer image-test chart-test simulate bench fuzz soak lint lint-rust generate constraints clean

serve: .venv/.runtime
	$(BIN)/carpool serve examples/digits/model.onnx $(ARGS)

demo: .venv/.runtime
	$(BIN)/python examples/digits/demo.py

# Many tests wait for a server, so three workers suit even two cores. ARGS="-n 0" runs in one.
test: $(EXTENSION) .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-rust:
	cd server/front && cargo test --locked $(ARGS)

# PyTorch, TensorFlow, and the tests that download public models.
test-frameworks: $(EXTENSION) .venv-frameworks/.dev
	$(FRAMEWORKS)/pytest -m "frameworks or downloads" $(ARGS)

# KServe's Python client, which brings half of Kubernetes, in an environment of its own.
test-kserve: $(EXTENSION) .venv/.dev build/kserve/.installed
	KSERVE_PYTHON=$(CURDIR)/build/kserve/bin/python $(BIN)/pytest -m kserve $(ARGS)

build/kserve/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet kserve==0.21.0
	@touch $@

# A built wheel, a git install, and installs where cargo cannot work, all outside the checkout.
test-install: $(EXTENSION) .venv/.dev
	$(BIN)/python scripts/check_install.py

# The learned policy against a grid of fixed settings, on a virtual clock.
simulate: .venv/.dev
	$(BIN)/python -m benchmarks.simulation $(ARGS)

# Carpool beside Triton, MLServer, mosec and the bare model. It needs h2load and two idle cores.
bench: $(EXTENSION) .venv/.dev
	$(BIN)/python -m benchmarks.peers $(ARGS)

# Ten minutes for each decoder, in atheris or cargo fuzz. ARGS="--seconds 60 native" narrows it.
fuzz: build/fuzz/.installed build/cargo-fuzz/bin/cargo-fuzz
	PATH="$(CURDIR)/build/cargo-fuzz/bin:$$PATH" nice -n 19 build/fuzz/bin/python -m fuzz $(ARGS)

build/cargo-fuzz/bin/cargo-fuzz:
	cargo install --quiet --locked --debug --root build/cargo-fuzz cargo-fuzz@0.13.2

build/fuzz/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[dev]' atheris==3.0.0
	@touch $@

# Ten minutes of mixed traffic with version swaps. ARGS="--seconds 120" shortens it.
soak: $(EXTENSION) .venv/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

# A Go client and grpcurl, on both transports.
test-clients: $(EXTENSION) .venv/.dev build/clients/bin/grpcurl
	PATH="$$PATH:$(CURDIR)/build/clients/bin" CGO_ENABLED=0 $(BIN)/pytest -m clients tests/interop $(ARGS)

build/clients/bin/grpcurl:
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/clients" --override-channels \
		--channel conda-forge grpcurl $(if $(shell command -v go),,go-nocgo)

# Triton's own load generator completes a run. It needs x86-64 Linux and micromamba.
test-perf-analyzer: $(EXTENSION) .venv/.runtime
	scripts/perf_analyzer.sh

# Builds both images and serves from each, with Docker or else buildah. BASE and BUILD_FLAGS in the
# environment go to the build.
image-test: .venv/.dev
	$(BIN)/pytest -m deployment tests/deploy/test_image.py --capture=no $(ARGS)

# The Helm chart and the KServe runtime, against a Kubernetes API server on loopback.
chart-test: $(EXTENSION) .venv/.dev build/kubernetes/bin/kube-apiserver
	PATH="$(CURDIR)/build/kubernetes/bin:$$PATH" \
		$(BIN)/pytest -m deployment tests/deploy/test_chart.py tests/deploy/test_kubernetes.py $(ARGS)

build/kubernetes/bin/kube-apiserver:
	micromamba create --quiet --yes --prefix "$(CURDIR)/build/kubernetes" --override-channels \
		--channel conda-forge kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd

lint: lint-rust .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check
	$(BIN)/python scripts/generate_settings_reference.py --check

lint-rust:
	cd server/front/fuzz && cargo fmt --all --check
	cd server/front && cargo clippy --locked --all-targets -- --deny warnings
	cd server/front && PYO3_NO_PYTHON=1 cargo clippy --locked --features python -- --deny warnings

generate: .venv/.dev
	$(BIN)/python scripts/generate_protos.py
	$(BIN)/python scripts/generate_settings_reference.py

# Pins the newest versions that work together.
constraints:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/python -m pip install --quiet --editable '.[dev]'
	build/pins/bin/python -m pip list --format freeze --exclude-editable \
		--exclude pip --exclude setuptools > constraints.txt

clean:
	rm -rf .venv .venv-frameworks build dist $(EXTENSION)

# An install goes on without the compiled transport, but what tests or measures it stops here.
$(EXTENSION): $(CRATE)
	$(PYTHON) scripts/build_extension.py

.venv/pyvenv.cfg .venv-frameworks/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Carpool needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)

.venv/.runtime: pyproject.toml constraints.txt $(CRATE) | .venv/pyvenv.cfg
	$(BIN)/python $(PIP_INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@ .venv/.runtime

# TF Serving's client stubs ask for the GPU build of TensorFlow, so they come without dependencies.
.venv-frameworks/.dev: pyproject.toml constraints.txt | .venv-frameworks/pyvenv.cfg
	$(FRAMEWORKS)/python $(PIP_INSTALL) --editable '.[dev,text]' torch==2.13.0 \
		tensorflow-cpu==2.22.0 transformers==5.27.1 sentence-transformers==6.3.0 langchain-openai openvino
	$(FRAMEWORKS)/python $(PIP_INSTALL) --no-deps tensorflow-serving-api
	@touch $@
