"""The searches, on losses that need no model."""

from functools import partial
from itertools import product, repeat

import pytest
import torch
from conftest import assert_close, random_masks
from hypothesis import given
from hypothesis import strategies as st

from dyvec_tl.errors import NoGradientError
from dyvec_tl.search import (
    Examples,
    Gradient,
    Paper,
    Problem,
    Reinforce,
    Soft,
    round_probs,
)
from dyvec_tl.search.base import straight_through
from dyvec_tl.search.effects import integrated_gradients
from dyvec_tl.search.reinforce import antithetic, estimate_gradient

WARM = Reinforce(warm_up=0.75)


def run(search, problem, seed=0):
    return list(search(problem, torch.Generator().manual_seed(seed)))


def planted(target, **options):
    """Run n is worse than run 0 by n, and each is best at its own target."""

    def loss(masks, runs):
        # The distance from the target, with a gradient even at the target itself.
        return (target[runs] + masks * (1 - 2 * target[runs])).sum((1, 2)) + 10 * runs

    return Problem(loss, tuple(target.shape[1:]), len(target), **options)


@given(st.lists(st.floats(0.05, 0.95), min_size=3, max_size=3), st.integers(0, 999))
def test_the_estimators_expectation_is_the_exact_gradient(probs, seed):
    table = torch.randn(8, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    p = torch.tensor(probs, dtype=torch.float64)

    def loss(masks):
        return table[(masks.flatten(-2).double() @ p.new_tensor([4, 2, 1])).long()]

    logits = p.logit().requires_grad_()
    every = p.new_tensor(list(product([0, 1], repeat=3)))
    chance = torch.distributions.Bernoulli(logits=logits).log_prob(every).sum(1).exp()
    (exact,) = torch.autograd.grad(chance @ table, logits)

    # A pair of masks depends only on which of three intervals each position's noise falls in.
    edges = torch.stack([0 * p, p.minimum(1 - p), p.maximum(1 - p), 0 * p + 1])
    expected = torch.zeros(3, dtype=torch.float64)
    for cell in map(torch.tensor, product(range(3), repeat=3)):
        low, high = edges[cell, range(3)], edges[cell + 1, range(3)]
        masks = antithetic(p.view(1, 1, 3), ((low + high) / 2).view(1, 1, 1, 3))
        expected += (high - low).prod() * estimate_gradient(p.view(1, 1, 3), masks, loss(masks))[
            0, 0
        ]
    assert_close(expected, exact, 1e-6)


@pytest.mark.parametrize(
    "search",
    [Reinforce(steps=60), WARM, Gradient(steps=60, rate=1), Soft(steps=40)],
)
@given(seed=st.integers(0, 999))
def test_a_planted_mask_is_recovered_in_every_run(search, seed):
    target = random_masks(2, 3, 4, seed=seed)
    last = run(search, planted(target), seed)[-1]
    assert torch.equal(last.probs.round(), target)
    # Rounding the sum of the probabilities up can add one position.
    assert (last.masks.round() >= target).all()
    assert ((last.masks.round() - target).sum((1, 2)) <= isinstance(search, Reinforce)).all()


@given(seed=st.integers(0, 999))
def test_a_mask_for_each_example_learns_more_from_the_same_passes(seed):
    target = random_masks(2, 8, 12, seed=seed)

    def losses(masks, runs):
        return (masks - target[runs, None]).abs().sum((2, 3))

    def wrong(per_example):
        problem = planted(target, batches=repeat(Examples(16, losses)))
        last = run(Reinforce(steps=20, samples=4, per_example=per_example), problem, seed)[-1]
        return (last.probs.round() != target).sum()

    assert wrong(per_example=True) < wrong(per_example=False) / 3


@given(seed=st.integers(0, 999))
def test_straight_through_is_exact_for_a_linear_loss(seed):
    generator = torch.Generator().manual_seed(seed)
    worth = torch.randn(2, 3, 5, generator=generator)
    logits = torch.randn(2, 3, 5, generator=generator).requires_grad_()
    problem = Problem(lambda masks, runs: (masks * worth[runs]).sum((1, 2)), (3, 5), 2)
    expected = problem.loss(logits.sigmoid(), problem.runs)
    masks = random_masks(2, 3, 5, seed=seed)
    _, got = straight_through(problem, logits.sigmoid(), masks, problem.runs)
    assert_close(got, torch.autograd.grad(expected.sum(), logits)[0], 1e-6)


@given(seed=st.integers(0, 999))
def test_a_warm_up_learns_more_from_fewer_masks(seed):
    target = random_masks(1, 8, 12, seed=seed)

    def wrong(warm_up):
        problem = Problem(lambda masks, _: (masks * (1 - 2 * target)).sum((1, 2)), (8, 12))
        last = run(Reinforce(steps=12, samples=4, warm_up=warm_up), problem, seed)[-1]
        return (last.probs.round() != target).sum()

    assert wrong(0.75) < wrong(0) / 3


def test_a_warm_up_reports_its_own_masks_losses_and_is_never_ended_on():
    worth = torch.linspace(-1, 1, 12).view(3, 4)
    problem = Problem(lambda masks, runs: (masks * worth).sum((1, 2)) + runs, (3, 4), 2)
    steps = run(Reinforce(steps=8, warm_up=0.75), problem)
    assert [step.candidate for step in steps] == [False] * 6 + [True] * 2
    for step in steps:
        assert_close(step.losses, problem.loss(step.masks, step.runs), 1e-6)


@pytest.mark.parametrize(
    "blind", [torch.detach, torch.round, lambda x: torch.from_numpy(x.numpy())]
)
def test_without_a_gradient_the_warm_up_says_so_and_sampling_alone_succeeds(blind):
    target = random_masks(1, 3, 4)
    problem = Problem(lambda masks, _: (blind(masks) - target).abs().sum((1, 2)), (3, 4))
    with pytest.raises(NoGradientError):
        run(Reinforce(steps=60, warm_up=0.9), problem)
    assert torch.equal(run(Reinforce(steps=60), problem)[-1].probs.round(), target)


def test_an_error_that_isnt_about_gradients_is_raised_as_it_is():
    def broken(masks, runs):
        raise RuntimeError("a hook failed")

    with pytest.raises(RuntimeError, match="a hook failed"):
        run(WARM, Problem(broken, (3, 4)))


@pytest.mark.parametrize("at_once", [False, True])
def test_integrated_gradients_share_out_the_fall_in_loss(at_once):
    def loss(gates):
        first, second, third = gates.unbind(-1)
        return (5 - 2 * first + third**2 - 6 * first * second).sum()

    shares = integrated_gradients(loss, torch.tensor([1, 0.5, 0]), 3, at_once=at_once)
    assert_close(shares, torch.tensor([2 + 1.5, 1.5, 0]), 1e-6)


def test_the_paper_search_is_algorithm_1():
    target, generator = random_masks(1, 2, 3), torch.Generator().manual_seed(0)
    p = [0.5] * 6
    for _ in range(25):
        m = [float(u < q) for u, q in zip(torch.rand(6, generator=generator), p, strict=True)]
        reward = -sum(abs(a - b) for a, b in zip(m, target.flatten().tolist(), strict=True))
        p = [q + 0.01 * (a - q) / (q * (1 - q)) * reward for a, q in zip(m, p, strict=True)]
        p = [min(max(q, 0.1), 0.9) for q in p]
    steps = run(Paper(steps=25, rate=0.01, epsilon=0.1), planted(target, may_drop=True))
    assert steps[-1].probs.flatten().tolist() == pytest.approx(p, abs=1e-3)
    assert [step.candidate for step in steps] == [False] * 25 + [True]
    assert torch.equal(steps[-1].masks, round_probs(steps[-1].probs))


def test_rounding_takes_the_ceiling_of_the_sum_and_the_earliest_tie():
    probs = torch.tensor([[[0.3, 0.9, 0.3], [0.3, 0.2, 0.1]]])
    assert round_probs(probs).tolist() == [[[1, 1, 1], [0, 0, 0]]]
    assert round_probs(probs, budget=1).tolist() == [[[0, 1, 0], [0, 0, 0]]]


@pytest.mark.parametrize("kind", [Reinforce, partial(Reinforce, warm_up=0.5), Gradient, Soft])
def test_weak_runs_are_dropped_only_when_allowed(kind):
    target = random_masks(1, 3, 4).expand(6, -1, -1)
    assert run(kind(), planted(target, may_drop=True))[-1].runs.tolist() in ([0], [0, 1])
    assert len(run(kind(race=False), planted(target, may_drop=True))[-1].runs) == 6
    assert len(run(kind(), planted(target))[-1].runs) == 6


@pytest.mark.parametrize("search", [Reinforce(), WARM, Gradient(steps=40, rate=1), Soft()])
def test_a_budget_goes_to_the_positions_that_matter(search):
    worth = torch.full((4, 6), 0.01)
    worth[[1, 3], [4, 2]] = 1

    def loss(masks, runs):
        return (3 - (masks * worth).sum((1, 2))) ** 2

    steps = [step for step in run(search, Problem(loss, (4, 6), budget=2)) if step.candidate]
    assert all(step.masks.count_nonzero() <= 2 for step in steps)
    assert min(steps, key=lambda step: step.losses).masks[0].nonzero().tolist() == [[1, 4], [3, 2]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Soft(steps=0),
        lambda: Paper(rate=-1),
        lambda: Reinforce(samples=3),
        lambda: Reinforce(steps=4, warm_up=4),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize("rescue", [False, True])
def test_a_rounded_mask_that_overshoots_gives_way_to_a_sampled_one(rescue):
    def loss(masks, runs):
        """Only masks with as many positions in their second half as in their first do well."""
        return (masks[:, 0].mean(1) - masks[:, 1].mean(1)).abs() * 5

    search = Reinforce(steps=2, samples=4, rescue=rescue)
    step = next(search(Problem(loss, (2, 200)), torch.Generator().manual_seed(0)))
    assert step.losses.equal(loss(step.masks, step.runs))
    assert (float(step.losses) < 0.5) == rescue
