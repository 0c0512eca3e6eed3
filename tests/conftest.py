import gc
import os
from contextlib import nullcontext

import pytest
import tiny
import torch
import transformers
from hypothesis import HealthCheck, settings
from reference import Reference

import dyvec_tl as dv

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Tiny models gain nothing from threads.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

CLASSES = ["bridge", "hooked"] if tiny.HAS_HOOKED else ["bridge"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for the tiny models: cuda, mps or pretend")


def pytest_configure(config):
    if config.getoption("--device") == "cpu":  # Or load_model would take a GPU, in bfloat16.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # Otherwise every garbage collection walks all of the imported libraries.


@pytest.fixture(scope="session", autouse=True)
def _no_shared_state():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # An import may have seen the GPU already.
            patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setenv("DYVEC_STORE", "off")
        patch.delenv("DYVEC_DATA", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """Where ``build`` puts its models. The plain reference always stays on the CPU."""
    kind = request.config.getoption("--device")
    if kind == "pretend":
        import pretend
    with pretend.running() if kind == "pretend" else nullcontext():
        yield kind


@pytest.fixture(scope="session", params=CLASSES)
def build(request, device):
    """Makes a fresh tiny model, of each class that this TransformerLens has."""

    def make(architecture="gpt2", process=False):
        if request.param == "hooked":
            return tiny.moved(tiny.hooked(architecture, process), device)
        model = tiny.bridge(architecture)
        if process:
            model.enable_compatibility_mode(disable_warnings=True)
        return tiny.moved(model, device)

    return make


@pytest.fixture(scope="session")
def model(build):
    """A tiny Llama, which tests must leave as they found it."""
    return build("llama")


@pytest.fixture(scope="session")
def reference():
    """The plain implementation, on ``model``'s weights."""
    return Reference(tiny.hugging_face("llama"), tiny.tokenizer())


@pytest.fixture(scope="session")
def vector(model):
    return quick_fit(model, tiny.WORDS)


@pytest.fixture(scope="session")
def classifier(model):
    return quick_fit(model, tiny.REVIEWS, labels=tiny.LABELS)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return str(tiny.save(tmp_path_factory.mktemp("model")))


def quick_fit(model, shots, **options):
    """A vector with a mask that is neither empty nor full, in a few forward passes."""
    defaults = {
        "search": dv.search.Reinforce(steps=2, samples=4),
        "strategies": [(0, 2)],
        "objective": "ce",
    }
    return dv.fit(model, shots, **defaults | options)


def random_masks(*shape, seed=0):
    return (torch.rand(*shape, generator=torch.Generator().manual_seed(seed)) < 0.5).float()


def on(model, tokens):
    return tokens.to(dv.adapt(model).device)


def assert_close(got, wanted, within):
    torch.testing.assert_close(got.detach().cpu(), wanted.detach().cpu(), atol=within, rtol=0)


@pytest.fixture(scope="session")
def gpt2():
    return dv.load_model("gpt2", device="cpu")
