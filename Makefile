PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
# pip would compile on one core. Some packages hold files that are no valid Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib mdha/*/ || true
# tensorrt-rtx has wheels for x86-64 Linux and for Windows.
RTX := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),rtx)

.PHONY: demo test lint test-slow test-cuda test-gpu bench

demo: $(VENV)/.base
	$(BIN)/mdha export demo -o build/demo
	$(if $(RTX),$(BIN)/mdha build build/demo,@echo "tensorrt-rtx has no wheel for this platform, so no engine is built.")
	$(BIN)/mdha generate build/demo --prompt "The return statement" --max-tokens 240 --temperature 0.6 --seed 1

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p mdha

test-slow: $(VENV)/.dev $(VENV)/.lm-eval $(addprefix $(VENV)/.with-,triton-server tensorrt-registry tensorrt-10)
	$(BIN)/pytest -q -m "slow and not gpu"

test-cuda: $(VENV)/.dev
	@$(BIN)/mdha doctor --json | grep -q '"arch"' || { echo "error: no NVIDIA GPU was found; see mdha doctor" >&2; exit 1; }
	$(BIN)/pytest -q -m cuda tests/plugins/test_kernel.py tests/runtime/backends/test_device_memory.py
	$(BIN)/python -m benchmarks.convolution

test-gpu: test-cuda
	$(INSTALL) -e ".[tensorrt]" "onnxruntime-gpu[cuda,cudnn]"
	$(BIN)/pytest -q -m "gpu and not cuda"
	$(BIN)/python -m benchmarks.speed --gpu

bench: $(VENV)/.dev
	$(INSTALL) --group peers
	$(BIN)/python -m benchmarks.speed

COMMA := ,
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard plugins/cpu/*.* plugins/cpu/*/*)

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	touch $@

$(VENV)/.base: $(VENV)/.pip $(SOURCES)
	$(INSTALL) --no-compile -e ".$(if $(RTX),[rtx])"
	$(COMPILE)
	touch $@

# labml-nn is a test oracle. Its own requirements would replace torch, and kserve's would replace protobuf.
$(VENV)/.dev: $(VENV)/.pip $(SOURCES)
	$(INSTALL) --no-compile -e ".[dev,ray$(if $(RTX),$(COMMA)rtx)]"
	$(INSTALL) --no-deps labml-nn labml --group kserve-client
	$(COMPILE)
	touch $(VENV)/.base $@

# A dependency group that would clash with the environment, in a folder of its own.
$(VENV)/.with-%: $(VENV)/.base
	rm -rf $(VENV)/$*
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $(VENV)/$* --group $*
	touch $@

# lm-evaluation-harness is a client, so it runs in an environment of its own, without torch.
$(VENV)/.lm-eval: $(VENV)/.base
	$(PYTHON) -m venv --clear --without-pip $(VENV)/lm-eval
	$(BIN)/pip --python $(VENV)/lm-eval install --quiet --disable-pip-version-check -c constraints.txt --group lm-eval
	touch $@
