# `make results` runs the command behind each figure in the docs, and keeps what it prints in
# $(RESULTS)/NAME.txt. A name that has that file is done. The studies and `benchmarks.accuracy`
# also resume part way. Only `speed`, `circuit-times` and `reader-costs` need an idle machine.

RESULTS ?= runs/results
SMOL := HuggingFaceTB/SmolLM2-360M-Instruct
SMALL := HuggingFaceTB/SmolLM2-135M-Instruct
LARGE := HuggingFaceTB/SmolLM2-1.7B-Instruct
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
all_but_mtv = aha S=1 S=H random-1 random-50 random-100 partial full other-4 other-8 other-16 \
	zero-shot-latents shuffled-labels other-task random-mask icl tv tv-eqr fv lora probe
# The runs with 10 and 20 seeds repeat comparisons that fewer left open, so their folders are read first.
run.claims = $(call study,$(CLAIMS) --arms $(all_but_mtv)) \
	&& $(call study,$(CLAIMS) --arms mtv --seeds 10,-mtv) \
	&& $(call study,$(CLAIMS) --arms icl --shots 16,-16-shots) \
	&& $(call study,$(CLAIMS) --arms icl --shots 4 --seeds 10,-4-shots) \
	&& $(call study,$(CLAIMS) --arms random-50 random-100 lora probe --seeds 10,-10) \
	&& $(call study,$(CLAIMS) --arms S=1 S=H full other-4 other-8 --seeds 20,-20) \
	&& $(verdicts) $(addprefix $(RESULTS)/claims,-20 -10 -4-shots -16-shots -mtv) $(RESULTS)/claims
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

run.audit = $(BIN)/python tests/test_audit_simulation.py 100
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
