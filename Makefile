PYTHON ?= python3
SHELL := bash
BIN := .venv/bin
# Most modules of the large libraries are never imported, and compiling them all takes minutes.
INSTALL := install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
FRAMEWORKS := .venv-frameworks/bin/pytest -n 2 -m "frameworks or not frameworks"
PROTOS := $(wildcard protos/tokenreel/v1/*.proto)

.PHONY: demo test test-all test-mixed test-install test-frameworks test-floors test-s3 test-compose
.PHONY: chaos check format stubs bench

demo: .venv/installed  ## build, serve, train, kill, resume; INPUT= and TOKENIZER= use your own
	$(BIN)/python examples/demo.py $(if $(INPUT),--input "$(INPUT)") $(if $(TOKENIZER),--tokenizer "$(TOKENIZER)")

test: .venv/installed
	$(BIN)/pytest -n 3  # many tests wait for a timeout, so this suits two cores too

test-all: check test test-mixed test-frameworks test-floors test-install test-s3 test-compose chaos

test-mixed: .venv/installed  ## with release 0.1, installed from the history
	$(BIN)/pytest -m mixed tests/compat

test-install: .venv/installed  ## a wheel, a git URL, and the oldest supported libraries
	$(BIN)/pytest -m install

test-frameworks: .venv-frameworks/installed  ## the adapters, and the old tokenizers
	$(FRAMEWORKS) tests/adapters tests/builder/test_tokenizers.py

# The newer huggingface_hub registers a pytest plugin that the older one does not have.
test-floors: .venv-frameworks/floors/installed  ## the oldest frameworks and gRPC
	PYTHONPATH=$(CURDIR)/.venv-frameworks/floors $(FRAMEWORKS) -p no:huggingface_hub \
		tests/adapters/test_{transformers,accelerate,lightning,jax}.py -k "not latest" \
		tests/dataserver/test_{service,versions}.py tests/trainer/test_remote.py

test-s3: .venv/installed  ## needs SeaweedFS's weed
	$(BIN)/pytest -m s3

test-compose: .venv/installed  ## needs a Docker engine
	$(BIN)/pytest -m compose

chaos: .venv/installed  ## SEED= varies the faults
	$(BIN)/pytest -s -m "(chaos or not chaos) and not s3" tests/test_chaos.py tests/test_damage.py \
		tests/builder/test_faults.py::test_a_thousand_kills

check: .venv/installed .venv-protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	out=$$(mktemp -d) && $(call protoc,$$out) && \
	diff -r -x __init__.py -x __pycache__ $$out/tokenreel/v1 src/tokenreel/v1 && rm -r $$out

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: .venv-protoc/installed
	$(call protoc,src)

bench: .venv/installed  ## CORPUS= is a folder of JSON Lines; ONLY= names sections; PEERS=no; CHART=; AGAINST=
	$(BIN)/python -m compileall -q src builder dataserver trainer  # as an installed copy is
	$(BIN)/python -m benchmarks $(CORPUS) $(if $(CHART),--chart $(CHART)) \
		$(if $(filter no,$(PEERS)),--no-peers) $(if $(AGAINST),--against $(AGAINST)) \
		$(if $(ONLY),--only $(ONLY))

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) -r requirements-dev.txt -e ".[all]"
	touch $@

.venv-frameworks/installed: pyproject.toml requirements-frameworks.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip $(INSTALL) -r requirements-frameworks.txt -e ".[build]"
	.venv-frameworks/bin/pip $(INSTALL) --no-deps torchtitan==0.4.0 trl==1.20.0
	touch $@

.venv-frameworks/floors/installed: .venv-frameworks/installed requirements-floors.txt
	rm -rf $(@D)
	.venv-frameworks/bin/pip $(INSTALL) --no-deps --target $(@D) -r requirements-floors.txt
	touch $@

# Stubs refuse to load under a grpcio or protobuf older than their generator, so it is an old one.
.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip $(INSTALL) grpcio-tools==1.66.2 mypy-protobuf==3.6.0 "setuptools<81"
	touch $@

protoc = PATH="$(CURDIR)/.venv-protoc/bin:$$PATH" python -m grpc_tools.protoc -I protos $(PROTOS) \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)
