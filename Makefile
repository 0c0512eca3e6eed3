PYTHON ?= python3
MODEL ?= gpt2
DEVICE ?= cuda
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
tests = $(addprefix tests/test_,$(addsuffix .py,$1))
MODEL_TESTS := $(call tests,exactness injection calls engine scoring staleness swaps algebra \
	store vector fitting evaluation baselines analysis answer_latents attention loading circuits)
COMMAND_TESTS := $(call tests,notebooks docs release cli circuits circuit_page evidence audit_simulation \
	studies study_guards study_work)
DEVICE_TESTS := $(call tests,devices exactness engine swaps)
STUDIES := main source eqr segments transfer cost search controls

.PHONY: demo test lint test-library test-commands test-device test-tl3 docs bench paper

demo: .venv/installed
	$(BIN)/python -m benchmarks.demo --model $(MODEL)

# In parts, so that make --jobs can run them side by side.
test: lint docs test-library test-commands

test-library: .venv/installed-for-tests
	$(BIN)/pytest -q $(addprefix --ignore ,$(COMMAND_TESTS))

test-commands: .venv/installed-for-tests
	$(BIN)/pytest -q $(COMMAND_TESTS)
	$(BIN)/pytest -q --device pretend $(DEVICE_TESTS) -k "test_devices or llama-aha or (test_every_path and llama)"

test-device: .venv/installed-for-tests
	$(BIN)/pytest -q --device $(DEVICE) -m "not real"

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On TransformerLens 3.9: HookedTransformer, and that version's Bridge.
test-tl3: .venv-tl3/installed
	.venv-tl3/bin/pytest -q $(MODEL_TESTS)

# The manual as a site, in runs/site.
docs: .venv/installed-for-tests
	$(BIN)/mkdocs build --strict --config-file docs/.mkdocs.yml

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
