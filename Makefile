# Every target sets up what it needs, from uv.lock unless it says otherwise. Only Python 3 and make are required:
# uv finds or fetches the release in .python-version.
PYTHON ?= python3
UV_VERSION := 0.14.1
KERAS_RELEASES := 3.15 3.16
ARGS ?= tflite --int8

UV := .venv-uv/bin/uv
SYNC := $(UV) sync --quiet --locked --inexact --compile-bytecode --extra audio --extra hub --extra images
BIN := .venv/bin
PYTEST := $(BIN)/pytest

export ORT_DISABLE_TELEMETRY := 1

.PHONY: export test test-slow test-pi test-hub test-install test-browser test-zoo test-newest keras-releases examples lint bench setup clean

export: setup
	$(BIN)/attn-export $(ARGS)

test: setup .venv-tflite-runtime/ready
	$(PYTEST) -n 2 -rs

test-slow test-zoo test-pi test-hub test-install test-browser: test-%: setup .venv-tflite-runtime/ready
	$(PYTEST) -n 2 -rs -m $*

test-slow: keras-releases
keras-releases: $(KERAS_RELEASES:%=.venv-keras/%)

# What `pip install` gives today: no lock.
test-newest: .venv-tflite-runtime/ready | $(UV)
	$(UV) venv --quiet --clear .venv-newest
	$(UV) pip install --quiet --no-config --refresh --compile-bytecode --python .venv-newest \
		--editable '.[audio,hub,images,json,keras-hub,micro,npu]' hypothesis pytest pytest-xdist
	.venv-newest/bin/pytest -n 2 -rs

examples: setup
	$(BIN)/python examples/keras_classifier.py build/classifier
	$(BIN)/python examples/sensor_stream.py build/sensor
	$(BIN)/python examples/microcontroller.py build/motor
	$(BIN)/attn-export onnx sentence-transformers/all-MiniLM-L6-v2 --int8 --calibration examples/handbook.txt --out build/minilm
	$(BIN)/python examples/semantic_search.py build/minilm examples/handbook.txt "my board will not start"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: setup .venv-tflite-runtime/ready
	$(SYNC) --group bench
	$(BIN)/python -m benchmarks $(SUITES)

setup: $(UV)
	@$(SYNC)

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv==$(UV_VERSION)

# tflite-runtime 2.14 needs numpy 1, and has wheels only for Linux and Python up to 3.11.
.venv-tflite-runtime/ready: tests/tflite-runtime.txt | $(UV)
ifeq ($(shell uname),Linux)
	if $(UV) venv --quiet --clear --python 3.11 $(@D); then \
	$(UV) pip install --quiet --no-config --python $(@D) --requirement $<; \
	else echo "Python 3.11 is not available, so tflite-runtime is not tested."; fi
endif
	@mkdir -p $(@D) && touch $@

# Keras alone, for a test to put in front of the locked one.
.venv-keras/%: | setup
	$(UV) pip install --quiet --no-config --no-deps --compile-bytecode --python .venv --target $@ 'keras==$*.*'

clean:
	rm -rf .venv .venv-uv .venv-tflite-runtime .venv-keras .venv-newest build
