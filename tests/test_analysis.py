import io
from dataclasses import replace

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks
from reference import edit_of

import dyvec_tl as dv
import interp
from interp.cli import main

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


@pytest.mark.parametrize("site", ["sar", "aha"])
def test_the_logit_lens_is_the_plain_models(model, reference, site):
    mask = torch.tensor([[0, 0], [1, 0], [0, 0]])
    vector = quick_fit(model, tiny.WORDS, site=site).replace(mask=mask)
    written = vector.beta * vector.latents[1] * mask[1].repeat_interleave(16)
    if site == "aha":
        written = reference.blocks[1].self_attn.o_proj(written)
    logits = reference.model.lm_head(reference.model.model.norm(written))
    lens = interp.logit_lens(model, vector)
    assert set(lens["layer"]) == {1}
    assert lens["token_id"].tolist() == logits.topk(5).indices.tolist()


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
    sites = interp.compare_sites(model, dv.Shots(tiny.REVIEWS, tiny.LABELS), tiny.REVIEWS, **QUICK)
    accuracy = sites.to_frame()["accuracy"]
    assert accuracy["sar - aha"] == accuracy["sar"] - accuracy["aha"]
    one_head = sites.vectors["aha"].latents[1] * torch.eye(4)[2].repeat_interleave(8)
    energy = reference.blocks[1].self_attn.o_proj(one_head).square().view(4, 8).sum(1)
    assert_close(sites.spread[1, 2], energy / energy.sum(), 1e-5)
    assert sum(axes.get_ylabel() == "layer" for axes in interp.plot_sites(sites).axes) == 2


def test_figures_have_labels_and_keep_text_as_text(model, vector):
    nasty = r"$\oops{$ <b>"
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
