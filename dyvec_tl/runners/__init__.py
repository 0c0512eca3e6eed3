"""Running prompts under injections: the fast way where it proves exact, else the plain way."""

import warnings
from collections.abc import Iterable, Sequence

import torch

from dyvec_tl.injection import Injection
from dyvec_tl.models import Lens
from dyvec_tl.prompts import Tokens, shared_start
from dyvec_tl.runners.base import Node, Runner, answer_nodes
from dyvec_tl.runners.cached import CachedRunner, Stem
from dyvec_tl.runners.plain import PlainRunner

__all__ = ["Node", "Runner", "Runners", "SlowPathWarning", "answer_nodes"]

_WORTH_A_PASS = 48  # Tokens. Reading the weights once costs about as much as running this many.


class SlowPathWarning(UserWarning):
    """The cached path isn't exact on this model, so a slower one is in use."""


class Runners:
    """Makes runners for batches of ``prompts``, which share one stem.

    Args:
        room: How many tokens may follow a prompt.
    """

    def __init__(self, lens: Lens, prompts: Sequence[Tokens], room: int) -> None:
        self.lens, self._room = lens, room
        shared = shared_start([prompt[:-1] for prompt in prompts])
        self.shared = shared if len(shared) * (len(prompts) - 1) >= _WORTH_A_PASS else ()
        self._stem: Stem | None = None
        self._slow = False

    def make(self, prompts: Sequence[Tokens], nodes: Iterable[Node]) -> Runner:
        nodes = list(nodes)
        if not self._slow:
            try:
                return self._fast(prompts, nodes)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # An architecture that we haven't met can fail in any way.
                # If the plain path fails too, its error is the one to show.
                with torch.no_grad():
                    PlainRunner(self.lens, prompts[:1], [Node(0)]).logits(self._probe(1))
                self._slow = True
                self._warn(str(error).split("\n")[0] or type(error).__name__)
        return PlainRunner(self.lens, prompts, nodes)

    def _fast(self, prompts: Sequence[Tokens], nodes: list[Node]) -> Runner:
        longest = max(map(len, prompts))
        beyond = f"the prompts outrun its sliding window of {self.lens.window} tokens"
        if longest + self._room > self.lens.window:
            raise NotImplementedError(beyond)
        self._stem = self._stem or Stem.of(self.lens, self.shared)
        runner = CachedRunner(self.lens, prompts, nodes, self._stem)
        if runner.span > self.lens.window:
            raise NotImplementedError(beyond)
        hooks = tuple(self.lens.user_hooks())
        if longest > self.lens.checked.get(hooks, 0):
            self._check(runner)
            self.lens.checked[hooks] = longest
        return runner

    @torch.no_grad()
    def _check(self, fast: CachedRunner) -> None:
        """Compare the last of a few samples with the plain path, on the longest and shortest."""
        samples = min(fast.capacity, 2 if len(fast.nodes) <= 64 else 1)
        probe = self._probe(samples)
        by_length = sorted(range(len(fast.prompts)), key=lambda i: len(fast.prompts[i]))
        nodes = []
        for prompt in {by_length[0], by_length[-1]}:
            deepest = max((n for n in fast.nodes if n.prompt == prompt), key=lambda n: len(n.path))
            nodes += [*answer_nodes(*deepest), deepest]
        got = fast.logits(probe)[-1, [fast.nodes[node] for node in nodes]].float()
        wanted = PlainRunner(self.lens, fast.prompts, nodes).logits(probe[-1:])[0].float()
        error = (got - wanted).abs().max()
        if not error <= max(5e-5, 8 * torch.finfo(self.lens.dtype).eps) * wanted.abs().max():
            raise ArithmeticError(f"its logits differ from the plain path's by {error:.2g}")

    def _probe(self, samples: int) -> Injection:
        """Edits that differ between samples, so that a leak from one to the next shows."""
        lens, generator = self.lens, torch.Generator().manual_seed(0)
        masks = torch.rand(samples, lens.n_layers, 1, generator=generator)
        latents = torch.zeros(lens.n_layers, lens.d_model, device=lens.device)
        return Injection.of("sar", masks / 2, latents, alpha=0, beta=0)

    def _warn(self, reason: str) -> None:
        if not self.lens.warned_slow:
            self.lens.warned_slow = True
            warnings.warn(
                f"Using a slower, exact path, since the cached one doesn't hold on this model: "
                f"{reason}.",
                SlowPathWarning,
                stacklevel=5,
            )
