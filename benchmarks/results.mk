# `make results` runs the command behind each figure in the docs, and keeps what it prints in
# $(RESULTS)/NAME.txt. A name that has that file is done. The studies and `benchmarks.accuracy`
# also resume part way. Only `speed`, `circuit-times` and `reader-costs` need an idle machine.

RESULTS ?= runs/results
SMOL := HuggingFaceTB/SmolLM2-360M-Instruct
SMALL := HuggingFaceTB/SmolLM2-135M-Instruct
LARGE := HuggingFaceTB/SmolLM2-1.7B-Instruct
PYTHIA := EleutherAI/pythia-410m
CLAIMS := benchmarks/studies/claims.toml
LATENTS := benchmarks/studies/latents.toml

accuracy = $(BIN)/python -m benchmarks.accuracy $1 --out $(RESULTS)/$*$2.jsonl
study = $(BIN)/dyvec-interp study $1 --out $(RESULTS)/$*$2 && $(BIN)/dyvec-interp report $(RESULTS)/$*$2 $3
verdicts = $(BIN)/python -m benchmarks.verdicts
map_test = $(BIN)/python -m benchmarks.maps $1

WORDS := antonym capitalize country-capital english-french present-past singular-plural
twelve = recipes --rows 100 --tasks nhsd sarcasm sst2 ade ag_news trec6 $(WORDS)
beside_icl = --arms icl default best calibrated-icl --against icl best calibrated-icl
run.recipes = $(call accuracy,$(twelve) $(beside_icl),-gpt2) \
	&& $(call accuracy,$(twelve) $(beside_icl) --model $(SMOL),-360M)
run.more-data = $(call accuracy,$(twelve) --model $(SMOL) --arms icl default-256) \
	&& $(call accuracy,recipes --rows 100 --tasks sst2 trec6 --model $(SMOL) --seeds 1 --arms default-256 lora-256,-lora)
run.chat = $(call accuracy,chat --model $(SMALL) --tasks demo-json --rows 50,-json) \
	&& $(call accuracy,chat --model $(SMOL) --tasks demo-quiz --rows 50,-quiz)
defaults = defaults --seeds 2 --rows 64 --tasks sst2 trec6 sarcasm present-past capitalize singular-plural
run.defaults = $(call accuracy,$(defaults),-gpt2) && $(call accuracy,$(defaults) --model $(SMOL),-360M)
run.baselines = $(call accuracy,baselines --tasks sarcasm sst2 trec6 --seeds 2 --rows 64)
run.claims = $(call study,$(CLAIMS)) && $(call study,$(CLAIMS) --arms icl --shots 4 16,-shots) \
	&& $(verdicts) $(RESULTS)/claims $(RESULTS)/claims-shots
run.latents = $(call study,$(LATENTS)) && $(verdicts) $(RESULTS)/latents

run.shipped-maps = $(MAKE) maps MAP_FOLDER=$(RESULTS)
run.map-words = $(call map_test,words) && $(call map_test,words --model $(SMOL) --rows 40)
run.map-stability = $(call map_test,stability)
run.map-sites = $(call study,maps --model gpt2 --limit 30,,--against sar-10%)

readers = $(BIN)/python -m benchmarks.readers
HIDDEN = $(RESULTS)/hidden.safetensors
both_rests = --model $(SMOL) --maps $(SMOL) $(HIDDEN)
run.readers = $(readers) learn $(HIDDEN) --model $(SMOL) --rest hidden \
	&& $(call accuracy,rest $(both_rests) --tasks seen --seeds 1 --rows 24 --arms icl fifth-mean fifth-hidden,-rest) \
	&& $(call accuracy,readers $(both_rests) --tasks unseen --rows 40,-360M) \
	&& $(call accuracy,readers --tasks unseen --rows 40,-gpt2)
run.reader-kinds = $(readers) kinds && $(readers) kinds --model $(SMOL)
run.reader-costs = $(readers) learn $(RESULTS)/seed-1.safetensors --model $(SMOL) --seed 1 \
	&& $(readers) overlap $(RESULTS)/seed-1.safetensors --model $(SMOL) && $(readers) speed --model $(SMOL)

sizes = sizes --tasks english-french choose_first_of_3 fruit_v_animal_3 sst2 trec6 sarcasm --against icl readers-icl
run.sizes = $(call accuracy,$(sizes) --model $(SMALL),-135M) && $(call accuracy,$(sizes) --model $(SMOL),-360M) \
	&& $(call accuracy,$(sizes) --model $(LARGE) --since $(RESULTS)/sizes-135M.jsonl,-1.7B)
precision = $(BIN)/python -m benchmarks.precision
run.precision = $(precision) knockouts $(SMALL) && $(precision) accuracy $(SMALL) \
	&& $(precision) backends gpt2 $(SMALL) $(SMOL) $(LARGE)

circuits = $(BIN)/python -m benchmarks.circuits
find = $(circuits) find --model $1 --out $(RESULTS)/circuits-$(notdir $1).jsonl --tasks \
	choose_last_of_3 demo-gerund next_item lowercase_first_letter $2
run.circuits = $(call find,gpt2,fruit_v_animal_3 sarcasm sarcasm:renamed@flipped) \
	&& $(call find,openai-community/gpt2-medium,antonym sst2 --seeds 1) \
	&& $(call find,$(PYTHIA),antonym sst2 --seeds 1) && $(call find,$(SMOL),antonym sst2 sst2@flipped --seeds 1)
run.circuit-times = $(foreach model,gpt2 $(PYTHIA) $(SMOL),$(circuits) time --model $(model) --tasks demo-gerund &&) true
run.flips = $(circuits) flips --tasks sst2 trec6 --seeds 12
run.picture = $(circuits) picture --tasks demo-past-tense --out docs/circuit.png
run.planted = $(BIN)/python tests/test_circuits.py 40 && $(BIN)/python tests/test_audit_simulation.py 40
run.coverage = $(BIN)/pytest -v tests/test_study_intervals.py
run.speed = $(MAKE) bench ARGS="--models gpt2 --rounds 3"

ONLY ?= $(sort $(patsubst run.%,%,$(filter run.%,$(.VARIABLES))))

.PHONY: results
results: $(ONLY:%=$(RESULTS)/%.txt)

$(RESULTS)/%.txt: | .venv/installed-for-tests
	$(if $(run.$*),,$(error There is no result called $*; see benchmarks/results.mk))
	mkdir -p $(RESULTS)
	($(run.$*)) > $@.part
	mv $@.part $@
	cat $@
