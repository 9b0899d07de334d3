# Every target installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VLLM_VENV ?= .venv-vllm
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Python compiles the few modules that are imported, and must keep them. Compiling all at installation takes minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-vllm lint demo

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# vLLM fixes its own torch, so it has an environment of its own. That one has the oldest versions that are supported.
test-vllm: $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/pytest -q -n 2 --dist loadfile tests/vllm tests/kernels/test_launch.py tests/test_compat.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Without a GPU it calibrates on less text and does not try int8 activations, to end within ten minutes on two cores.
demo: $(VENV)/installed
	$(BIN)/blrinfer compress $(DEMO_MODEL) --bits 4 -o demo-model --overwrite \
		$$($(BIN)/python -c "import torch; torch.cuda.is_available() or print('--samples 24 --seq-len 128 --activation-dtype float')")
	$(BIN)/blrinfer generate demo-model --chat --prompt "What is gravity?" --max-new-tokens 32

# uv unpacks torch in less than half of the time that pip takes.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable ".[dev]"
	touch $@

$(VLLM_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet uv
	$(VLLM_VENV)/bin/uv pip install --quiet --python $(VLLM_VENV) --editable . \
		vllm==0.26.0 transformers==5.17.0 hypothesis peft pytest pytest-xdist
	touch $@
