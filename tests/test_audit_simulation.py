"""The audit as an instrument: how often it shows claims that are true, and claims that are false.

``python tests/test_audit_simulation.py RUNS`` prints the shares. Each run has its own noise on a
planted model's weights, and its own rows, shots and seed.
"""

import os
import random
import sys
import warnings
from collections import Counter
from dataclasses import replace
from unittest import mock

import planted
import pytest
import torch
from planted import OTHERS, TASK, TASK_HEAD

import dyvec_tl as dv
import interp
from dyvec_tl.tasks.examples import shuffle_outputs
from interp.auditing import running

TRUE = ("gain", "positions", "necessity", "latents", "labels")
FALSE = {
    "noise": ("gain", "positions", "latents", "labels"),
    "a constant answer": ("gain", "positions", "latents", "labels"),
    "a shuffled map": ("gain", "positions", "necessity", "latents", "labels"),
    "wrong labels": ("labels",),
    "a model that ignores labels": ("labels",),
}
_READ = ("placement", "necessity", "controls")


def setting(case, seed):
    """A model, a vector and a task with 50 test rows."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    model, shots = (
        planted.noisy_model(seed, case != "a model that ignores labels"),
        TASK.sample(6, seed),
    )
    rows = [dv.Example(f"{n} {x}", y) for n, (x, y) in enumerate(rng.choices(TASK.test, k=50))]
    task, mask = replace(TASK, test=rows), planted.mask(TASK_HEAD)
    if case == "wrong labels":
        shots = dv.Shots(shuffle_outputs(shots, rng))
    latents = dv.extract_latents(model, shots, "aha").mean(0)
    if case == "noise":
        latents = torch.randn(latents.shape, generator=generator) * latents[1, 48:72].std()
    if case == "a shuffled map":
        mask = mask.roll(rng.randrange(1, planted.HEADS), 1)
    vector = dv.intervention(model, "aha", mask, latents, shots=shots)
    if case == "a constant answer":  # Two labels, in rows that are sorted by label.
        two = rng.sample(TASK.test, 2)
        rows = [dv.Example(f"{n} {two[n // 25].input}", two[n // 25].output) for n in range(50)]
        task = dv.Task("sorted", rows[::5], rows, tuple(y for _, y in two))
        token = model.encoder().answer(*two[0])[0]
        push = 2 * model.unembedding[token].expand(planted.LAYERS, -1)
        last = torch.eye(planted.LAYERS)[-1, :, None]
        vector = dv.intervention(model, "block", last, push, alpha=1, shots=task.sample(4, seed))
    return model, vector, task


def verdicts(case, seed):
    """Only the analyses that these claims rest on are run."""
    model, vector, task = setting(case, seed)
    unread = dict.fromkeys(running._steps(model, vector, task, [], 0, 0, "kl").keys() - _READ, "")
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(running, "_inapplicable", return_value=unread),
    ):
        findings = interp.audit(model, vector, task, others=OTHERS, seed=seed).findings
    return dict(zip(findings["test"], findings["verdict"], strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_true_claims_are_shown(seed):
    found = verdicts("the right vector", seed)
    assert [found[test] for test in TRUE] == ["shown"] * len(TRUE)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", FALSE)
def test_false_claims_are_not(case, seed):
    found = verdicts(case, seed)
    assert [test for test in FALSE[case] if found[test] == "shown"] == []


if __name__ == "__main__":
    os.environ["DYVEC_STORE"], runs = "off", int(sys.argv[1])
    for name, tests in ({"the right vector": TRUE} | FALSE).items():
        each = [verdicts(name, 2000 + run) for run in range(runs)]
        shown = Counter(test for found in each for test in tests if found[test] == "shown")
        print(name, {test: f"{shown[test]} of {runs}" for test in tests}, flush=True)
