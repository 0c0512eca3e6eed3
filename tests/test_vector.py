import copy
import json
import re
import tomllib
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import tiny
import torch
from conftest import quick_fit
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from safetensors import safe_open
from safetensors.torch import save_file

import dyvec_tl as dv
from dyvec_tl.methods import container
from dyvec_tl.methods.display import pooled

HERE = Path(__file__).parent
words = st.text(min_size=1).filter(str.strip)


@given(st.lists(st.tuples(st.text(), words), max_size=3), st.floats(-9, 9), st.sampled_from([1, 8]))
def test_a_saved_vector_loads_equal(vector, tmp_path_factory, shots, beta, segments):
    path = tmp_path_factory.mktemp("vectors") / "v.safetensors"
    changed = vector.replace(mask=torch.linspace(0, 1, 3 * segments).view(3, -1), beta=beta)
    changed = replace(changed, shots=dv.Shots(shots), template=dv.Template("{input}→{output}"))
    changed.save(path)
    assert dv.load_vector(path) == changed != vector


def test_format_version_1_opens_whole():
    vector = dv.load_vector(HERE / "fixtures" / "vector-v1.safetensors")
    assert (vector.site, vector.alpha, vector.beta, vector.steer) == ("sar", 0, 2, "prompt")
    assert (list(vector.shots), vector.labels) == (tiny.REVIEWS, tiny.LABELS)
    assert (vector.template, vector.search["name"], vector.seed) == (dv.Template(), "reinforce", 0)
    assert len(vector.history[0].losses) == 2
    model = tiny.bridge("llama")
    assert torch.allclose(
        vector.latents, dv.extract_latents(model, vector.shots).mean(0), atol=1e-4
    )
    with vector.apply(model):
        logits = model(vector.tokens(model, "good"))[0, -1, :6]
    as_released = [0.69887, -0.29432, -0.78309, -0.46338, 0.80158, 0.15641]
    assert logits.tolist() == pytest.approx(as_released, abs=2e-5)


def test_format_version_5_opens_whole():
    model, stored = tiny.bridge("llama"), dv.load_vector(tiny.FIXTURES / "vector-v5.safetensors")
    again = dv.fit(model, stored.shots, config=stored.config)
    assert stored.config.heads == ("L1H3", "L2H0")
    assert torch.allclose(again.effects, stored.effects, atol=1e-3)


def test_effects_are_saved_and_belong_to_the_vector_as_it_was_fitted(model, vector, tmp_path):
    vector.save(tmp_path / "v")
    assert torch.equal(dv.load_vector(tmp_path / "v").effects, vector.effects)
    edited = [
        vector.replace(beta=3),
        2 * vector,
        vector + vector,
        vector.gated(torch.ones(3, 1) / 2),
    ]
    edited += [vector.transfer(model, tiny.REVIEWS), dv.intervention(model)]
    edited.append(dv.load_vector(tiny.FIXTURES / "vector-v4.safetensors"))
    for one in edited:
        assert one.effects is None
        assert "Gates at" in one._repr_html_()


@pytest.mark.parametrize("site", ["aha", "sar"])
def test_effects_are_drawn_by_head_only_at_aha(model, site):
    fitted, effects = quick_fit(model, tiny.WORDS, site=site, segments=8), torch.zeros(3, 8)
    effects[1, 4:6], effects[2, 0] = 1, -1
    vector = replace(fitted, fit=replace(fitted.fit, effects=effects))
    html, text = vector._repr_html_(), repr(vector)
    assert re.findall(r'opacity="(.*?)" fill="(.*?)"', html) == [
        ("1.00", "#0072b2"),
        ("0.50", "#d55e00"),
    ]
    assert f"Effects at {site}" in html
    assert "Full blue is 2 nats" in html
    assert f"1.00 nats in all; most from {'L1H2' if site == 'aha' else 'layer 1'} (2.00)" in text
    assert ("head" in html) == ("L1H2" in html) == (site == "aha")
    assert max(map(len, text.split("\n"))) < 100


def test_pooling_keeps_each_layers_total():
    values = torch.tensor([[1.0, 2.0, 4.0]])
    assert pooled(values, 2, "sum").tolist() == [[2, 5]]
    assert pooled(values, 6, "sum").tolist() == [[0.5, 0.5, 1, 1, 2, 2]]
    assert pooled(values, 6).tolist() == [[1, 1, 2, 2, 4, 4]]


def test_format_version_4_opens_whole():
    model, stored = tiny.bridge("llama"), dv.load_vector(tiny.FIXTURES / "vector-v4.safetensors")
    rows = dv.load_task("demo-sentiment").train[:6]
    again = dv.fit(model, stored.shots, config=stored.config, train=rows)
    assert (again.origin, stored.origin.seed) == (stored.origin, 2)
    assert again.history[0].losses == pytest.approx(stored.history[0].losses, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "search", "refusal"),
    [
        ("best", "soft", None),
        ("recipe-map", "reinforce", None),
        ("start", "soft", "start="),
        ("annealed", "annealed", "earlier release"),
        ("from-a-map", "shared map", None),
    ],
)
def test_a_vector_whose_options_are_gone_opens_whole(name, search, refusal, tmp_path):
    path, model = tiny.FIXTURES / f"vector-v4-{name}.safetensors", tiny.bridge("llama")
    stored = dv.load_vector(path)
    stored.save(tmp_path / "again")
    again = dv.load_vector(tmp_path / "again")
    assert (again, again.config, again.search["name"]) == (stored, stored.config, search)
    assert search in repr(again)
    assert len(again.predict(model, ["hot"])) == 1
    with safe_open(path, "pt") as file:
        assert torch.equal(again.mask, file.get_tensor("edits.0.mask"))
        config = json.loads(file.metadata()["settings"])["fit"]["config"]
    if refusal:
        kept = json.loads(json.dumps(again.config.to_dict()))
        assert config.pop("objective").items() <= kept["objective"].items()
        assert config.items() <= kept.items()
        with pytest.raises(ValueError, match=refusal):
            dv.fit(model, again.shots, config=again.config)
    if config:
        usable = again.config.replace(search="soft", steps=1, needs=())
        assert dv.fit(model, again.shots, config=usable).segments == stored.segments


def test_a_stored_config_keeps_settings_that_this_release_lacks(model, vector):
    data = vector.config.to_dict()
    data |= {"patience": 3, "search": data["search"] | {"momentum": 0.5}}
    config = dv.FitConfig.from_dict(data)
    assert (config.needs, config.to_dict()["search"]) == (("patience=3",), data["search"])
    assert dv.FitConfig.from_dict(config.to_dict()) == config
    with pytest.raises(ValueError, match="patience=3"):
        dv.fit(model, vector.shots, config=config)


def test_format_version_2_opens_whole():
    fitted, total = (
        dv.load_vector(HERE / "fixtures" / f"{name}-v2.safetensors") for name in ("vector", "sum")
    )
    model = tiny.bridge("llama")
    assert fitted.config.search == dv.search.Soft(steps=2, start=0.0)
    again = dv.fit(model, fitted.shots, config=fitted.config)
    assert torch.allclose(again.mask, fitted.mask, atol=1e-4)
    assert again.history[0].losses == pytest.approx(fitted.history[0].losses, abs=1e-3)
    assert [edit.site for edit in total.edits] == ["sar", "block"]
    assert total.at("sar") == 0.5 * fitted
    prompts = [(fitted.shots[:-1], fitted.shots[-1])]
    (latents,) = dv.extract_latents(model, fitted.shots, "block", prompts=prompts)
    wanted = 0.5 * fitted + dv.intervention(model, "block", total.at("block").mask, latents)
    scores = (one.answer(model, ["good"], 1)[0].label_log_probs for one in (total, wanted))
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:-60] + bytes([b[-60] ^ 1]) + b[-59:],
        lambda b: b.replace(b"cold", b"cool"),
    ],
)
def test_a_damaged_file_is_refused(vector, tmp_path, damage):
    vector.save(path := tmp_path / "v")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        dv.load_vector(path)


def test_other_files_are_told_apart(vector, tmp_path, monkeypatch):
    save_file({"weight": torch.ones(1)}, tmp_path / "weights")
    with pytest.raises(ValueError, match="not a DyVec vector"):
        dv.load_vector(tmp_path / "weights")
    with monkeypatch.context() as patch:
        patch.setattr(container.Format, "version", 99)
        vector.save(tmp_path / "future")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        dv.load_vector(tmp_path / "future")


def test_an_interrupted_save_keeps_the_old_file(vector, tmp_path, monkeypatch):
    (path := tmp_path / "v").write_text("old")

    def half(self, data):
        self.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(KeyboardInterrupt):
        vector.save(path)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": torch.ones(3, 5)}, "divisors"),
        ({"mask": torch.ones(2, 4)}, "3 layers"),
        ({"mask": torch.full((3, 4), 2.0)}, "between 0 and 1"),
        ({"latents": torch.ones(4, 3, 32)}, "mean"),
        ({"beta": float("nan")}, "finite"),
        ({"steer": "some"}, "'some' is unknown"),
    ],
)
def test_replace_checks_its_parts(vector, change, message):
    with pytest.raises(ValueError, match=message):
        vector.replace(**change)


def test_transfer_keeps_the_mask_and_takes_new_latents(model, vector, reference):
    moved = vector.transfer(model, tiny.REVIEWS)
    assert torch.allclose(moved.latents, reference.latents(tiny.REVIEWS, "sar").mean(0), atol=1e-4)
    assert replace(moved.replace(latents=vector.latents), shots=vector.shots) == vector


@pytest.mark.parametrize("process", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma", "qwen2"])
def test_a_vector_moves_between_classes_and_dtypes(build, architecture, process, tmp_path):
    vector = quick_fit(build(architecture, process), tiny.REVIEWS, labels=tiny.LABELS)
    for dtype in (torch.float32, torch.bfloat16):
        other = dv.load_model(
            tiny.save(tmp_path, architecture), dtype=dtype, process_weights=process
        )
        assert vector.predict(other, ["fine"])[0] in tiny.LABELS


def test_other_models_are_refused_with_the_reason(build, vector):
    others = {
        "weights differ": tiny.bridge("llama", seed=1),
        "weights are processed": build("llama", process=True),
        "it has 3 layers of 4 heads of 12": build("qwen3"),
    }
    for reason, other in others.items():
        with pytest.raises(ValueError, match=reason):
            vector.predict(other, ["hot"])
        assert len(vector.rebind(other).predict(other, ["hot"])) == 1


def test_an_edit_after_a_check_is_noticed(build, vector):
    model = build("llama")
    vector.predict(model, ["hot"])
    model.blocks[2].mlp.W_out.data[4:8] = 0
    with pytest.raises(ValueError, match="mlp 2"):
        vector.predict(model, ["hot"])


def test_a_processed_vector_is_refused_on_a_hugging_face_model(build):
    vector = quick_fit(build("gpt2", process=True), tiny.WORDS)
    with pytest.raises(ValueError, match="processing shifts"), vector.apply(tiny.hugging_face()):
        pass


def test_the_notebook_view_shows_the_map_and_escapes_text(vector):
    html = replace(vector, shots=dv.Shots([], ["<b>", "ok"]))._repr_html_()
    assert "<svg" in html
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


def test_a_very_fine_mask_is_drawn_with_fewer_columns(vector):
    fine = (torch.arange(960) % 4 == 0).float().expand(3, -1)
    wide = replace(vector.fingerprint, d_model=960)
    edit = dv.Edit("sar", fine, torch.zeros(3, 960))
    html = dv.Intervention([edit], vector.template, vector.shots, wide)._repr_html_()
    assert set(re.findall(r'opacity="(.*?)"', html)) == {"0.25"}
    assert "960 segments averaged into 4" in html


def test_a_round_trip_through_a_mock_hub(vector, tmp_path, monkeypatch):
    def upload(repo_id, folder_path, commit_message):
        for path in Path(folder_path).iterdir():
            (tmp_path / path.name).write_bytes(path.read_bytes())
        return mock.Mock(commit_url=f"commit in {repo_id}")

    api = mock.create_autospec(huggingface_hub.HfApi)
    api.return_value.create_repo.return_value.repo_id = "lab/flip"
    api.return_value.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: tmp_path / name)
    assert vector.push_to_hub("flip") == "commit in lab/flip"
    assert dv.load_vector("lab/flip") == vector
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "dyvec-tl"
    assert '\n    ["hot", "cold"]\n' in card.text
    checkpoint = replace(vector, fingerprint=replace(vector.fingerprint, revision="step8"))
    checkpoint.push_to_hub("flip")
    assert "revision='step8'" in (tmp_path / "README.md").read_text()


def test_a_models_relative_folder_stays_out_of_sight_from_elsewhere(tmp_path, monkeypatch):
    model = copy.deepcopy(tiny.hugging_face("llama"))
    model.config.name_or_path = "secret-client/tuned"
    model.config.save_pretrained(tmp_path / "secret-client" / "tuned")
    monkeypatch.chdir(tmp_path)
    vector = dv.intervention(model)
    monkeypatch.chdir(tmp_path.parent)
    assert vector.fingerprint.public.name == vector.summary()["model"] == "tuned"


def test_a_private_push_to_a_public_repository_is_refused(vector, monkeypatch):
    api = mock.create_autospec(huggingface_hub.HfApi)
    api.return_value.repo_info.return_value.private = False
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    with pytest.raises(ValueError, match="is public"):
        vector.push_to_hub("lab/flip", private=True)
    api.return_value.upload_folder.assert_not_called()


def test_a_revision_is_passed_on_and_the_hubs_reason_is_kept(monkeypatch):
    def download(repo, name, revision):
        raise OSError(f"404 Client Error.\n\nRevision Not Found: {revision}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match="Revision Not Found: v7"):
        dv.load_vector("lab/flip", revision="v7")


def test_soft_gates_are_counted_as_positions(model):
    vector = dv.intervention(model, "aha", 0.4 * torch.eye(3, 4))
    assert "3 of 3 x 4 heads, with soft gates of 0.4 on average" in repr(vector)


def test_the_libraries_that_break_us_have_upper_bounds():
    listed = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = {r.name: r.specifier for r in map(Requirement, listed)}
    for name, too_new in {"transformer-lens": "5.0", "transformers": "5.24"}.items():
        assert version(name) in ranges[name]
        assert too_new not in ranges[name]
