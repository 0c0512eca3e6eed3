PYTHON ?= python3
MODEL ?= gpt2
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
tests = $(addprefix tests/test_,$(addsuffix .py,$1))
ADAPTER_TESTS := $(call tests,exactness engine scoring injection calls masked_icl staleness)
METHOD_TESTS := $(call tests,algebra store vector fitting evaluation baselines analysis answer_latents)
COMMAND_TESTS := $(call tests,notebooks studies study_guards study_work)
MAP_FOLDER := dyvec_tl/vector/maps
MAP_MODELS := gpt2 HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct
MAP_TASKS := antonym capitalize country-capital present-past synonym english-german person-instrument \
	park-country product-company lowercase_first_letter country-currency next_item
STUDIES := main source eqr segments transfer cost search controls

.PHONY: demo test lint test-library test-commands test-tl3 docs bench maps paper

demo: .venv/installed
	mkdir -p runs
	$(BIN)/dyvec fit demo-past-tense --model $(MODEL) --recipe best --out runs/demo-past-tense.safetensors
	$(BIN)/dyvec eval runs/demo-past-tense.safetensors demo-past-tense --against zero-shot,icl --show 4
	$(BIN)/dyvec fit demo-topics --model $(MODEL) --recipe best --out runs/demo-topics.safetensors
	$(BIN)/dyvec eval runs/demo-topics.safetensors demo-topics --against zero-shot,icl,calibrated-icl --show 4
	$(BIN)/dyvec fit demo-gerund --model $(MODEL) --map $(MODEL) --out runs/demo-gerund.safetensors
	$(BIN)/dyvec eval runs/demo-gerund.safetensors demo-gerund --against zero-shot,icl --show 4
	$(BIN)/dyvec-interp map $(MODEL) --out runs/map.png

# In parts, so that make --jobs can run them side by side.
test: lint test-library test-commands

test-library: .venv/installed-for-tests
	$(BIN)/pytest -q $(addprefix --ignore ,$(COMMAND_TESTS))

test-commands: .venv/installed-for-tests
	$(BIN)/pytest -q $(COMMAND_TESTS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On TransformerLens 3.9: the adapters with both model classes, and the methods with HookedTransformer.
test-tl3: .venv-tl3/installed
	.venv-tl3/bin/pytest -q $(ADAPTER_TESTS)
	.venv-tl3/bin/pytest -q $(METHOD_TESTS) -k "not bridge"

docs: .venv/installed
	$(BIN)/python docs/write_api.py

# The maps that ship in the package. Their tasks come from the network, or from DYVEC_DATA.
maps: .venv/installed
	set -e; for model in $(MAP_MODELS); do \
		$(BIN)/dyvec fit-map $(MAP_TASKS) --no-classification --answer-latents --model $$model \
			--out $(MAP_FOLDER)/$$(basename $$model).safetensors; \
	done

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

# The paper's own models, tasks and sizes. It needs a GPU, the hub, and access to LLaMA-2.
paper: .venv/installed-for-tests
	set -e; for study in $(STUDIES); do \
		$(BIN)/dyvec-interp study $$study --out runs/paper/$$study --protocol paper --device-map auto $(ARGS); \
		$(BIN)/dyvec-interp report runs/paper/$$study; \
	done

include benchmarks/results.mk

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/python $(INSTALL) --editable '.[test]'
	touch $@

.venv-tl3/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-tl3
	.venv-tl3/bin/python $(INSTALL) --editable '.[lora]' 'transformer-lens==3.9.*' pytest hypothesis
	touch $@

# steering-vectors asks for transformers 4, but the part that is timed runs on 5.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable '.[lora]' 'nnsight==0.8.*'
	.venv-bench/bin/python $(INSTALL) --no-deps 'steering-vectors==0.12.*'
	touch $@
