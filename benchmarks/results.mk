# `make results` runs the command behind each figure in the docs, and keeps what it prints in
# $(RESULTS)/NAME.txt. A name that has that file is done, and the longer commands also resume part
# way. Only `speed`, `circuit-times` and `large` need an idle machine.

RESULTS ?= runs/results
# The longest runs use bfloat16, which halves their time on a processor that has it. On any other,
# it can be a hundred times slower, so pass HALF=float32.
HALF ?= bfloat16
SMOL := HuggingFaceTB/SmolLM2-360M-Instruct
LARGE := HuggingFaceTB/SmolLM2-1.7B-Instruct
PYTHIA := EleutherAI/pythia-410m
CLAIMS := benchmarks/studies/claims.toml

accuracy = $(BIN)/python -m benchmarks.accuracy $1 --out $(RESULTS)/$*$2.jsonl
study = $(BIN)/dyvec-interp study $1 --out $(RESULTS)/$*$2 && $(BIN)/dyvec-interp report $(RESULTS)/$*$2
verdicts = $(BIN)/python -m benchmarks.verdicts

twelve = methods --tasks classes words --against icl calibrated-icl
run.default-fit = $(call accuracy,$(twelve),-gpt2) && $(call accuracy,$(twelve) --model $(SMOL),-360M)
large = --model $(LARGE) --dtype $(HALF)
run.large = $(call accuracy,methods --tasks classes words --arms icl default --seeds 2 $(large)) \
	&& $(circuits) find $(large) --tasks present-past country-capital --seeds 1 \
	--out $(RESULTS)/large-circuits.jsonl
run.claims = $(call study,$(CLAIMS) --dtype $(HALF)) \
	&& $(call study,$(CLAIMS) --dtype $(HALF) --arms icl --shots 4 16,-shots) \
	&& $(verdicts) $(RESULTS)/claims $(RESULTS)/claims-shots
run.words = $(call study,benchmarks/studies/words.toml --dtype $(HALF)) && $(verdicts) $(RESULTS)/words

classes := --tasks sarcasm sst2 trec6 --rows 64 --seeds 5
words := --tasks present-past capitalize singular-plural --rows 64 --seeds 5
long := --tasks demo-json --rows 20 --seeds 5 --arms default answer-latents
run.defaults = $(call accuracy,defaults $(classes),-classes) && $(call accuracy,defaults $(words),-words) \
	&& $(call accuracy,defaults $(long),-long) && $(call accuracy,more-rows $(words),-more-rows)
on_smol = $(call accuracy,defaults --model $(SMOL) $($1) --arms default $2,-$1)
run.defaults-360M = $(call on_smol,classes,H-segments six-strategies other-strength no-rescue) \
	&& $(call on_smol,words,no-queries skip-copies)
run.sparse = $(call accuracy,sparse $(words) --against budget heads)
run.baselines = $(call accuracy,baselines $(classes) --against lora probe mtv)

GPT2_TASKS := present-past capitalize singular-plural choose_first_of_3 fruit_v_animal_3 sarcasm
LARGER_TASKS := present-past choose_last_of_3 country-capital capitalize singular-plural
circuits = $(BIN)/python -m benchmarks.circuits
found = $(RESULTS)/circuits-$(notdir $1).jsonl
find = $(circuits) find --model $1 --writer-seeds 1 --out $(found) --tasks $2
run.circuits = $(call find,gpt2,$(GPT2_TASKS)) \
	&& $(call find,$(PYTHIA),$(LARGER_TASKS) lowercase_first_letter) \
	&& $(call find,$(SMOL),$(LARGER_TASKS) antonym)
run.instructions = $(circuits) find --model $(SMOL) --seeds 1 --out $(RESULTS)/instructions.jsonl
run.same-heads = $(BIN)/python tests/test_notebooks.py 5-instructions-or-demonstrations
run.circuit-times = $(foreach model,gpt2 $(PYTHIA),$(circuits) time --model $(model) --tasks demo-gerund &&) true

effects = $(BIN)/python -m benchmarks.effects --model $1 --rows 50 --circuits $(found) \
	--out $(RESULTS)/effects-$(notdir $1).jsonl --tasks $2
run.effects = $(call effects,gpt2,$(GPT2_TASKS)) \
	&& $(call effects,$(SMOL),$(LARGER_TASKS) sst2 --dtype $(HALF))

run.flips = $(circuits) flips --tasks sst2 trec6 --seeds 12
run.picture = $(BIN)/python -m benchmarks.demo --picture docs/effects.png
run.planted = $(BIN)/python tests/test_circuits.py 20 && $(BIN)/python tests/test_audit_simulation.py 10
run.coverage = $(BIN)/pytest -v tests/test_study_intervals.py
bench = $(MAKE) bench ARGS="--models $1 --rounds $2 --only $3"
run.speed = $(call bench,gpt2,7,masks fit) && $(call bench,$(PYTHIA),3,masks) && $(call bench,$(SMOL),3,backends)

ONLY ?= $(sort $(patsubst run.%,%,$(filter run.%,$(.VARIABLES))))

.PHONY: results
results: $(ONLY:%=$(RESULTS)/%.txt)

$(RESULTS)/%.txt: | .venv/installed-for-tests
	$(if $(run.$*),,$(error There is no result called $*; see benchmarks/results.mk))
	mkdir -p $(RESULTS)
	($(run.$*)) > $@.part
	mv $@.part $@
	cat $@

$(RESULTS)/effects.txt: | $(RESULTS)/circuits.txt
