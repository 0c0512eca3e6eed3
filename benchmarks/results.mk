# `make results` runs the command behind each figure in the docs, and keeps what it prints in
# $(RESULTS)/NAME.txt. A name that has that file is done. The studies and `benchmarks.accuracy`
# also resume part way. Only `speed` and `cost` need an idle machine.

RESULTS ?= runs/results
SMOL := HuggingFaceTB/SmolLM2-360M-Instruct
CLAIMS := benchmarks/studies/claims.toml
LATENTS := benchmarks/studies/latents.toml

accuracy = $(BIN)/python -m benchmarks.accuracy $1 --out $(RESULTS)/$*$2.jsonl
study = $(BIN)/dyvec-interp study $1 --out $(RESULTS)/$*$2 && $(BIN)/dyvec-interp report $(RESULTS)/$*$2 $3
verdicts = $(BIN)/python -m benchmarks.verdicts
map_test = $(BIN)/python -m benchmarks.maps $1

# docs/results.md
WORDS := antonym capitalize country-capital english-french present-past singular-plural
twelve = recipes --rows 200 --tasks nhsd sarcasm sst2 ade ag_news trec6 $(WORDS)
run.recipes = $(call accuracy,$(twelve) --arms icl calibrated-icl map best --against icl calibrated-icl,-gpt2) \
	&& $(call accuracy,$(twelve) --model $(SMOL) --arms icl calibrated-icl default random-mask best --against icl calibrated-icl random-mask,-360M)
run.more-data = $(call accuracy,$(twelve) --model $(SMOL) --arms icl best-256) \
	&& $(call accuracy,recipes --rows 200 --tasks sst2 trec6 --model $(SMOL) --seeds 1 --arms best-256 lora-256,-lora)
run.searches = $(call study,search --model $(SMOL) --limit 200 --arms gradient soft icl calibrated-icl,,--against icl)
run.searches-gpt2 = $(call study,search --model gpt2 --limit 100 --tasks sarcasm sst2 trec6 --arms paper gradient soft icl,-classes,--against icl) \
	&& $(call study,main --model gpt2 --limit 100 --tasks capitalize present-past singular-plural --shots 8 --search soft --arms icl,-words)
settings = settings --arms soft-sar soft-aha free-0.3 free-1.0 icl --seeds 2 --rows 64 --tasks sst2 trec6 sarcasm present-past
run.settings = $(call accuracy,$(settings) capitalize,-gpt2) \
	&& $(call accuracy,$(settings) antonym --model HuggingFaceTB/SmolLM2-135M-Instruct,-135M)
run.draft = $(call accuracy,draft --model distilbert/distilgpt2 --tasks sst2 trec6 sarcasm nhsd --seeds 4,-classes) \
	&& $(call accuracy,draft --tasks present-past capitalize --rows 64,-words)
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
run.latents = $(call study,$(LATENTS)) \
	&& $(call study,$(LATENTS) --arms random-1 partial other-4 other-16 --seeds 20,-20) \
	&& $(verdicts) $(RESULTS)/latents-20 $(RESULTS)/latents
run.cost = $(call study,cost --model distilbert/distilgpt2 --limit 50 --shots 8 --tasks sarcasm sst2 trec6)

# docs/maps.md
run.shipped-maps = $(MAKE) maps MAP_FOLDER=$(RESULTS)
run.map-words = $(call map_test,words) && $(call map_test,words --model $(SMOL) --rows 40)
run.map-stability = $(call map_test,stability)
run.map-classes = $(call map_test,classes --rows 100)
run.map-sites = $(call study,maps --model gpt2 --limit 30,,--against sar-10%)

# docs/studies.md and docs/performance.md
run.coverage = $(BIN)/pytest -v tests/test_study_intervals.py
run.speed = $(MAKE) bench ARGS="--models gpt2 --rounds 3" \
	&& $(MAKE) bench ARGS="--models $(SMOL) --rounds 2 --only masks release_fits release_scorers"

ONLY ?= $(sort $(patsubst run.%,%,$(filter run.%,$(.VARIABLES))))

.PHONY: results
results: $(ONLY:%=$(RESULTS)/%.txt)

$(RESULTS)/%.txt: | .venv/installed-for-tests
	$(if $(run.$*),,$(error There is no result called $*; see benchmarks/results.mk))
	mkdir -p $(RESULTS)
	($(run.$*)) > $@.part
	mv $@.part $@
	cat $@
