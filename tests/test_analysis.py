import io
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks
from matplotlib.figure import Figure
from reference import Reference, edit_of

import dyvec_tl as dv
import interp
from interp.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
QUICK = {"search": dv.search.Gradient(steps=2), "segments": 4}


def test_maps_and_curves(vector):
    assert interp.position_map(vector, "norms")[2, 1] == pytest.approx(
        vector.latents[2, 8:16].norm()
    )
    assert interp.layer_totals(vector)["mask"].tolist() == vector.mask.sum(1).tolist()
    assert tuple(interp.search_curves(vector)["loss"]) == vector.history[0].losses


@pytest.mark.parametrize("mode", ["removed", "alone"])
@torch.no_grad()
def test_knockouts_are_the_references(model, vector, reference, mode):
    def loss(mask):
        return reference.loss(tiny.REVIEWS, edit_of(vector.replace(mask=mask)))

    each = torch.eye(12).view(12, 3, 4)
    base, masks = (
        (vector.mask, vector.mask * (1 - each)) if mode == "removed" else (0 * each[0], each)
    )
    wanted = torch.stack([loss(mask) - loss(base) for mask in masks]).view(3, 4)
    assert_close(interp.knockout_map(model, vector, tiny.REVIEWS, mode=mode), wanted, 1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("site", ["sar", "aha", "mlp", "block"])
@torch.no_grad()
def test_the_logit_lens_is_the_direct_effect_in_a_real_run(build, architecture, site):
    model, plain = build(architecture), Reference(tiny.hugging_face(architecture), tiny.tokenizer())
    mask, latents = torch.tensor([[0, 0], [1, 0], [0, 0]]), plain.latents(tiny.WORDS, site)[0]
    vector = dv.intervention(model, site, mask, latents, beta=0.2, shots=tiny.WORDS)
    written = 0.2 * latents[1] * mask[1].repeat_interleave(16)
    if site == "aha":
        projection = plain.blocks[1].get_submodule(plain.projection)
        written = projection(written) - projection(0 * written)
    is_centred = architecture == "gpt2"
    norm = plain.model.transformer.ln_f if is_centred else plain.model.model.norm
    finals = []
    norm.register_forward_pre_hook(lambda _, given: finals.append(given[0][0, -1]))
    for text, _ in tiny.WORDS:
        plain.logits(plain.encode(text), edit_of(vector))
    finals, written = (x - is_centred * x.mean(-1, True) for x in (torch.stack(finals), written))
    scales = (finals.square().mean(-1) + (1e-5 if is_centred else 1e-6)).rsqrt()
    logits = plain.model.lm_head(norm.weight * written * scales.mean())
    wanted, lens = (logits - logits.mean()).topk(5), interp.logit_lens(model, vector)
    assert set(lens["layer"]) == {1}
    assert lens["token_id"].tolist() == wanted.indices.tolist()
    assert_close(torch.tensor(lens["logit"]).float(), wanted.values, 1e-4)


def test_the_lens_leaves_out_what_a_later_edit_erases(model, vector):
    erase = dv.intervention(model, "block", torch.tensor([[0], [1], [0]]))
    everywhere = vector.replace(mask=torch.ones(3, 4))
    assert set(interp.logit_lens(model, everywhere + erase)["layer"]) == {2}


def test_the_lens_refuses_heads_that_a_norm_follows(build):
    model = build("gemma2")
    with pytest.raises(dv.NotApplicableError, match="a norm or a scale"):
        interp.logit_lens(model, dv.intervention(model, "aha", shots=tiny.WORDS))


@torch.no_grad()
def test_the_heads_add_up_with_the_vectors_own_term(model, vector, reference):
    tokens = vector.tokens(model, "hot")
    with vector.apply(model):
        _, cache = model.run_with_cache(tokens)
    term = interp.own_term(model, vector, tokens)
    assert term[:, 0, -1].abs().max() > 0.1
    for layer, block in enumerate(reference.blocks):
        heads = block.self_attn.o_proj(cache[f"blocks.{layer}.attn.hook_z"].flatten(2).cpu())
        assert_close(heads + term[layer].cpu(), cache[f"blocks.{layer}.hook_attn_out"], 1e-4)


def test_attribution_is_the_references_integrated_gradient(model, vector, reference):
    wanted = torch.zeros(3, 4)
    for share in (0.1, 0.3, 0.5, 0.7, 0.9):
        gates = (share * vector.mask).requires_grad_()
        loss = reference.loss(tiny.WORDS, ("sar", vector.latents, gates, vector.alpha, vector.beta))
        wanted -= vector.mask * torch.autograd.grad(loss, gates)[0] / 5
    assert_close(interp.attribution_map(model, vector), wanted, 1e-3)


def test_analyses_agree_on_every_class_of_model_and_take_a_sum(model):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["o_proj"])  # It starts at no change.
    task = dv.Task("words", list(map(dv.Example._make, tiny.WORDS)), [])

    def numbers(given, **options):
        one = dv.baselines.task_vector(given, tiny.WORDS, **options)
        latents = one.latents.flip(0)
        both = 0.5 * one - dv.intervention(given, "block", random_masks(3, 2), latents, **options)
        tables = [
            interp.logit_lens(given, both, **options)["logit"],
            interp.faithfulness(given, both, tiny.REVIEWS, [1], draws=2, **options)["loss"],
            interp.head_scores(given, [task], **options)[["induction", "indirect_effect"]],
        ]
        maps = [
            interp.knockout_map(given, both, **options),
            interp.attribution_map(given, both, **options),
            interp.head_spread(given, latents, 4, **options),
            interp.own_term(given, both, both.tokens(given, "hot", **options), **options),
        ]
        return [torch.tensor(table.to_numpy()) for table in tables] + maps

    wanted = numbers(model)
    for other in tiny.hugging_face("llama"), peft.get_peft_model(tiny.hugging_face("llama"), lora):
        for got, expected in zip(numbers(other, tokenizer=tiny.tokenizer()), wanted, strict=True):
            assert_close(got, expected, 1e-3)


def test_overlap_tells_agreement_from_chance(vector):
    first, second = (vector.replace(mask=random_masks(3, 32, seed=seed)) for seed in (0, 1))
    table = interp.overlap({"a": first, "copy": first, "b": second})
    same, unrelated = table.iloc[0], table.iloc[1]
    assert (same["overlap"], same["p_value"]) == (1, 0.001)
    assert unrelated["chance_low"] <= unrelated["overlap"] <= unrelated["chance_high"]
    assert unrelated["chance"] == pytest.approx(1 / 3, abs=0.06)

    coarse, fine = (vector.replace(mask=torch.eye(3)[:, :1].repeat(1, n)) for n in (2, 32))
    layers_only = interp.overlap([coarse, fine]).iloc[0]
    assert (
        layers_only["overlap"] == layers_only["chance_within_layers"] == 1 > layers_only["chance"]
    )


def test_maps_that_agree_only_on_layers_dont_pass(vector):
    layers = torch.eye(3)[:, :1]
    pair = [vector.replace(mask=layers * random_masks(3, 32, seed=seed)) for seed in (0, 1)]
    (row,) = interp.overlap(pair).itertuples()
    assert row.p_anywhere < 0.05 < row.p_value
    assert row.caveat == "agree on layers only"


def test_unrelated_soft_gates_overlap_highly_and_adjust_to_nothing(vector):
    pair = [vector.replace(mask=0.5 + 0.1 * random_masks(3, 32, seed=seed)) for seed in (0, 1)]
    (row,) = interp.overlap(pair).itertuples()
    assert row.overlap > 0.85
    assert abs(row.adjusted) < 0.2
    assert "soft gates" in row.caveat


def test_unrelated_fits_with_one_seed_share_no_starting_mask(model):
    # The search hardly moves, so each mask is its start.
    still = {"search": dv.search.Gradient(steps=1, rate=1e-6), "segments": 32}
    words, reviews = (quick_fit(model, shots, **still) for shots in (tiny.WORDS, tiny.REVIEWS))
    heads = quick_fit(model, tiny.WORDS, site="aha", **still)
    gates = [replace(one, fit=replace(one.fit, effects=None)) for one in (words, reviews)]
    table = interp.overlap([*gates, words.replace(mask=heads.mask)])
    assert interp.overlap([words, reviews])["caveat"][0] == "compare with a fit to noise"
    assert (table["p_value"] > 0.05).all()

    old = [
        replace(fitted, fit=replace(fitted.fit, search={"name": "gradient"}))
        for fitted in (words, reviews)
    ]
    for pair in old, [words, words.transfer(model, tiny.REVIEWS)]:
        with pytest.warns(UserWarning, match="shared their search's noise"):
            assert interp.overlap(pair)["p_value"].isna().all()
    assert (
        interp.overlap([old[0], replace(old[1], origin=replace(old[1].origin, seed=1))])["p_value"]
        .notna()
        .all()
    )


def test_vectors_from_one_stored_map_get_no_p_value():
    names = "from-a-map", "start", "best"
    stored = [dv.load_vector(FIXTURES / f"vector-v4-{name}.safetensors") for name in names]
    with pytest.warns(UserWarning, match="both began at a stored map"):
        table = interp.overlap(stored)
    assert table["p_value"].isna().tolist() == [True, False, False]


def test_a_stored_map_is_drawn_and_serves_as_heads(tmp_path):
    stored = dv.load_map(path := FIXTURES / "map-v3-vectors.safetensors")
    axes = interp.plot_map(stored).axes[0]
    assert axes.images[0].get_array().tolist() == stored.mask.tolist()
    assert interp.overlap([stored, stored.heads])["overlap"][0] == 1
    assert main(["map", str(path), "--out", str(tmp_path / "map.svg"), "--kind", "probs"]) == 0


def with_effects(vector, effects, seed=0):
    """A dense vector with random gates, whose fit measured these effects."""
    dense = vector.replace(mask=random_masks(*effects.shape, seed=seed))
    return replace(dense, fit=replace(dense.fit, effects=effects))


def test_dense_vectors_overlap_by_their_effects_and_not_their_gates(vector):
    effects = torch.zeros(3, 32)
    effects[1, 8:16], effects[2, :8], effects[0, 0] = 3 / 8, 1 / 8, -1
    moved = effects.view(3, 4, 8).roll(1, -1).view(3, 32)
    one, same = with_effects(vector, effects), with_effects(vector, 2 * moved, seed=1)
    elsewhere = with_effects(vector, effects.roll(16, 1))  # It has the first one's very gates.
    alike, unlike, _ = interp.overlap([one, same, elsewhere]).itertuples()
    assert (alike.compared, alike.overlap, unlike.overlap) == ("effects", pytest.approx(1), 0)
    assert alike.correlation == pytest.approx(1)
    assert alike.p_anywhere < 0.05 < unlike.p_anywhere
    assert interp.compare_depths({"one": one}, 3)["one"].tolist() == pytest.approx([0, 0.75, 0.25])
    without = interp.overlap([one, vector.replace(mask=one.mask)]).iloc[0]
    assert (without["compared"], without["overlap"]) == ("gates", 1)


def test_overlap_takes_lists_of_heads_and_empty_masks(model, vector):
    lists = {"a": ["L1H1", "L2H0"], "b": [(1, 1), (0, 3)], "none": [], "neither": []}
    alone, known = interp.overlap(lists), interp.overlap(lists, model=model)
    for table in alone, known:
        assert table["overlap"].tolist() == pytest.approx([1 / 3, 0, 0, 0, 0, 0])
    assert alone["p_value"].isna().all()
    assert known["p_value"].tolist()[1:] == [1] * 5
    interp.plot_overlap(alone).savefig(io.BytesIO())
    empty = 1.5 * vector.replace(mask=0 * vector.mask)
    assert interp.overlap([empty, empty])["overlap"][0] == 0

    effects = torch.zeros(3, 32)
    effects[1, 8:16], effects[2, :8] = 3, 1
    heads = with_effects(quick_fit(model, tiny.WORDS, site="aha"), effects)
    assert interp.overlap([heads, lists["a"]])["overlap"][0] == pytest.approx(0.75 / 1.25)
    assert interp.compare_heads(model, lists["a"], heads)["shared"][0] == 2
    with pytest.raises(ValueError, match="lie at the 'aha' site"):
        interp.overlap([vector, lists["a"]])


def test_a_vector_is_drawn_by_its_effects_and_only_aha_has_heads(model, vector):
    effects = torch.zeros(3, 32)
    effects[1, 8:16], effects[2, :8], effects[0, 0] = 3, 1, -1
    sar, aha = (
        with_effects(x, effects) for x in (vector, quick_fit(model, tiny.WORDS, site="aha"))
    )
    axes, _, key = interp.plot_map(aha, circuit=["L1H1"]).axes
    assert axes.images[0].get_array().tolist() == effects.view(3, 4, 8).sum(-1).tolist()
    assert (axes.get_xlabel(), key.get_ylabel()) == ("head", "effect (nats)")
    assert axes.get_title().startswith("Effects at AHA\nlargest: L1H1, L2H0\n")
    assert [patch.get_center().round().tolist() for patch in axes.patches] == [[1, 1]]
    assert "L1H1" in interp.explore_map(aha).layout.title.text

    axes = interp.plot_map(sar, circuit=["L1H1"]).axes[0]
    assert (list(axes.patches), axes.lines[0].get_ydata().tolist()) == ([], [1])
    explored = interp.explore_map(sar, circuit=["L1H1"])
    said = axes.get_title() + axes.get_xlabel() + explored.data[0].hovertemplate
    assert not re.search(r"head|L\dH|H%", said + explored.layout.title.text)

    assert interp.plot_map(2 * sar).axes[0].get_title() == "Gates at SAR"
    key = interp.plot_map(sar.mask).axes[-1]
    assert [label.get_text() for label in key.get_yticklabels()] == ["gate shut", "gate open"]


def test_a_result_keeps_its_legend_and_is_otherwise_a_plain_tensor(vector):
    norms, file = interp.position_map(vector, "norms"), io.BytesIO()
    axes, _, key = interp.plot_map(2 * norms - norms.mean()).axes
    assert (axes.get_xlabel(), key.get_ylabel()) == ("segment", "from latent norm")
    torch.save(norms, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert {type(loaded), type(norms.sum()), type(norms > 0)} == {torch.Tensor}
    assert torch.equal(loaded, norms)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gptj", "gpt_neox", "gemma2"])
def test_whole_layers_are_the_same_at_both_sites_unless_a_norm_lies_between(build, architecture):
    model, whole = build(architecture), torch.eye(3)[..., None]
    sar, aha = (
        dv.MaskScorer(model, tiny.WORDS, dv.extract_latents(model, tiny.WORDS, site).mean(0), site)(
            whole, 0, 1
        )
        for site in ("sar", "aha")
    )
    assert torch.allclose(sar, aha, atol=1e-4) == (architecture != "gemma2")


def test_comparing_sites(model, reference):
    sites = interp.compare_sites(
        model, dv.Shots(tiny.REVIEWS, tiny.LABELS), tiny.REVIEWS, circuit=["L1H2"], **QUICK
    )
    accuracy = sites.to_frame()["accuracy"]
    assert accuracy["sar - aha"] == accuracy["sar"] - accuracy["aha"]
    one_head = sites.vectors["aha"].latents[1] * torch.eye(4)[2].repeat_interleave(8)
    energy = reference.blocks[1].self_attn.o_proj(one_head).square().view(4, 8).sum(1)
    assert_close(sites.spread[1, 2], energy / energy.sum(), 1e-5)
    helpful = sites.vectors["aha"].effects.clamp(min=0)
    wanted = [float(x / helpful.sum()) for x in (helpful.max(), helpful[1, 2])]
    assert sites.to_frame().loc["aha", ["concentration", "in_circuit"]].tolist() == pytest.approx(
        wanted
    )
    panels = {axes.get_xlabel(): axes for axes in interp.plot_sites(sites).axes}
    scores, segments, heads = (panels[x] for x in ("accuracy (95% interval)", "segment", "head"))
    assert segments.images[0].get_clim() == heads.images[0].get_clim()
    assert (len(segments.patches), len(heads.patches)) == (0, 1)
    drawn = [tuple(ends[:, 0]) for ends in scores.collections[0].get_segments()]
    assert drawn == [result.interval for result in sites.results.values()]
    assert heads.get_xlabel() == "head"


def test_a_map_is_dark_where_it_is_injected_and_pooled_when_it_is_fine(vector):
    (image,) = interp.plot_map(vector.mask, ax=Figure().subplots()).axes[0].images
    lightness = torch.tensor(image.to_rgba(image.get_array().data)[..., :3]).mean(-1)
    assert torch.equal(lightness < 0.5, vector.mask == 1)

    fine = random_masks(3, 768)
    axes = interp.plot_map(fine).axes[0]
    assert "768 pooled into 48" in axes.get_xlabel()
    assert axes.images[0].get_array().tolist() == fine.view(3, 48, 16).mean(-1).tolist()
    whole, _, pooled = interp.explore_map(fine).data
    assert (whole.z.shape, whole.visible, pooled.z.shape) == ((3, 768), False, (3, 48))


def test_a_narrow_panels_tick_labels_dont_touch():
    figure = Figure(figsize=(3, 3))
    axes = figure.subplots()
    interp.plot_map(torch.ones(12, 768), ax=axes)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert len(boxes) > 2
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_no_effect_is_drawn_apart_from_not_in_the_mask(vector):
    (image,) = interp.plot_map(torch.zeros(3, 4), within=vector).axes[0].images
    assert image.get_array().mask.tolist() == (vector.mask == 0).tolist()


def test_curves_mark_the_chosen_strategy_and_step(model):
    vector = quick_fit(model, tiny.WORDS, strategies=[(0, 1), (1, 1)])
    curves = interp.search_curves(vector)
    (kept,) = curves[curves["kept"]].itertuples()
    assert (kept.alpha, kept.size) == (vector.alpha, vector.mask.sum())
    names = [text.get_text() for text in interp.plot_curves(curves).legends[0].texts]
    marked = [name for name in names if "chosen" in name]
    assert marked == [f"alpha = {vector.alpha:g}, beta = 1 (chosen)"]
    with pytest.raises(ValueError, match="no search"):
        interp.plot_curves(interp.search_curves(2 * vector))


@pytest.mark.filterwarnings("error:Glyph", "ignore:.*no p-value")
def test_figures_have_labels_and_keep_text_as_text(model, vector):
    nasty = "$\\oops{$ <b> \u732b"
    figures = [
        interp.plot_map(vector.mask - 0.5, nasty, nasty),
        interp.plot_curves(interp.search_curves(vector)),
        interp.plot_logit_lens(interp.logit_lens(model, vector).assign(token=nasty)),
        interp.plot_overlap(interp.overlap({nasty: vector, "b": vector})),
    ]
    for figure in figures:
        figure.savefig(io.BytesIO())
        assert figure.axes[0].get_xlabel()
        assert figure.axes[0].get_ylabel()
    explored = interp.explore_map(vector.mask, title=nasty)
    assert explored.data[0].z.tolist() == vector.mask.tolist()
    assert not set("<$") & set(explored.layout.title.text)
    assert (
        tuple(interp.explore_curves(interp.search_curves(vector)).data[0].y)
        == vector.history[0].losses
    )


@pytest.mark.parametrize(
    ("suffix", "mark"), [("png", b"PNG"), ("SVG", b"<svg"), ("pdf", b"%PDF"), ("html", b"heatmap")]
)
def test_the_map_command(vector, tmp_path, suffix, mark):
    replace(vector, fingerprint=replace(vector.fingerprint, name="$a_$")).save(tmp_path / "v")
    assert main(["map", str(tmp_path / "v"), "--out", str(tmp_path / f"map.{suffix}")]) == 0
    assert mark in (tmp_path / f"map.{suffix}").read_bytes()
    assert main(["map", str(tmp_path / "v"), "--out", str(tmp_path / "map.doc")]) == 2


def test_the_map_command_draws_one_site_of_a_sum(model, vector, tmp_path, capsys):
    (vector + vector + dv.intervention(model, "mlp")).save(tmp_path / "v")
    command = ["map", str(tmp_path / "v"), "--out", str(tmp_path / "map.svg")]
    assert main(command) == 2
    assert "--site" in capsys.readouterr().err
    assert main([*command, "--site", "sar", "--kind", "norms"]) == 0
