"""oneDNN's matrix product against torch's own, whichever this processor would choose."""

from unittest import mock

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks

import dyvec_tl as dv
from dyvec_tl.models import products

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN"
)


@pytest.fixture
def onednn(monkeypatch):
    """Tiny products go to oneDNN too. Its calls are counted, forwards and backwards."""
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_WEIGHTS", 1)
    counted = mock.Mock(wraps=products._OneDnnLinear.apply)
    monkeypatch.setattr(products._OneDnnLinear, "apply", counted)
    return counted


@pytest.mark.parametrize("backend", ["fused", "cached"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("make", [tiny.bridge, tiny.hugging_face])
def test_losses_and_gradients_are_torchs_own(make, architecture, backend, onednn, monkeypatch):
    model, masks = dv.adapt(make(architecture), tiny.tokenizer()), random_masks(3, 3, 4)

    def score(name):
        scorer = dv.MaskScorer(model, tiny.WORDS, torch.ones(3, 32), backend=name)
        losses = scorer(masks.requires_grad_())
        onednn.reset_mock()
        return losses, *torch.autograd.grad(losses.sum(), masks)

    quick = score(backend)
    shapes = {call.args[1].shape for call in onednn.call_args_list}
    assert {(32, 32), (32, tiny.VOCABULARY)} <= shapes  # A block's, and the unembedding's.
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    for got, wanted in zip(quick, score("plain"), strict=True):
        assert_close(got, wanted, 1e-4)
    onednn.assert_not_called()


def test_weights_are_read_in_place_and_torch_is_left_alone(onednn):
    model, linear = tiny.hugging_face("llama"), torch.nn.functional.linear
    first, second = (quick_fit(model, tiny.WORDS, tokenizer=tiny.tokenizer()) for _ in range(2))
    assert first.probs.equal(second.probs)
    read = {call.args[1].untyped_storage().data_ptr() for call in onednn.call_args_list}
    assert read
    assert read <= {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    onednn.reset_mock()
    model.requires_grad_(False)(torch.arange(9)[None])
    onednn.assert_not_called()
    assert torch.nn.functional.linear is linear


def test_a_weight_that_onednn_doesnt_suit_is_left_to_torch(onednn):
    x, weight = torch.ones(8, 16), torch.ones(32, 16)
    assert products.suits_onednn(x, weight, None)
    assert not products.suits_onednn(x, weight[::2], None)
    assert not products.suits_onednn(x.bfloat16(), weight.bfloat16(), None)
    products.linear(x, weight.requires_grad_()).sum().backward()
    assert weight.grad.eq(8).all()


def test_one_of_a_bridges_three_projections_can_be_replaced():
    model, masks = tiny.bridge("gpt2"), random_masks(2, 3, 4)
    before = dv.MaskScorer(model, tiny.WORDS, torch.ones(3, 32), backend="fused")(masks)
    values = model.blocks[0].attn.v.original_component
    values.weight = torch.nn.Parameter(-values.weight.detach())
    fused, plain = (
        dv.MaskScorer(model, tiny.WORDS, torch.ones(3, 32), backend=name)(masks)
        for name in ("fused", "plain")
    )
    assert_close(fused, plain, 1e-4)
    assert (fused - before).abs().max() > 1e-3
