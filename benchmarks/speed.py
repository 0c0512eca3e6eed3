"""The timed comparisons. Each checks that its contenders agree before it times them."""

import random
from functools import partial
from importlib.util import find_spec
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import dyvec_tl as dv
from benchmarks import contenders
from benchmarks.timing import interleave, report, require_equal
from benchmarks.workload import ALPHA, BETA, Workload
from dyvec_tl.tasks.examples import shuffle_outputs

_OUR_MASKS, _THEIR_MASKS, _MATRIX, _ROWS = 128, 2, 2048, 48


def masks(work: Workload) -> None:
    """Masks a second, and the scorer's share of the machine's arithmetic rate."""
    scorer, chosen = dv.MaskScorer(work.model, work.shots, work.latents), work.masks(_OUR_MASKS)
    others = {name: make(work) for name, make in contenders.available().items()}
    ours = scorer(chosen[: scorer.batch_size], ALPHA, BETA)[:_THEIR_MASKS]
    for name, score in others.items():
        require_equal(name, score(chosen[:_THEIR_MASKS]), ours)
    square = torch.randn(_MATRIX, _MATRIX, device=work.device)
    timed = {
        "ours": partial(scorer, chosen, ALPHA, BETA),
        "torch": lambda: [square @ square for _ in range(10)],
    }
    if square.is_cpu and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        onednn = partial(torch.ops.mkldnn._linear_pointwise, square, square, None, "none", [], "")
        timed["oneDNN"] = lambda: [onednn() for _ in range(10)]
    timed |= {name: partial(score, chosen[:_THEIR_MASKS]) for name, score in others.items()}
    seconds = interleave(timed, work.rounds)
    print(f"  the scorer: {_OUR_MASKS / median(seconds['ours']):.1f} masks a second")
    for name in others:
        report(
            f"times as fast as {name}", seconds[name], seconds["ours"], _OUR_MASKS / _THEIR_MASKS
        )
    share = _OUR_MASKS * _operations_per_mask(work) / (10 * 2 * _MATRIX**3)
    fastest = min(timed.keys() & {"torch", "oneDNN"}, key=lambda name: median(seconds[name]))
    report(
        f"share of the fastest product's rate ({fastest})", seconds[fastest], seconds["ours"], share
    )


def backends(work: Workload) -> None:
    """The cached back end against the fused one, on 32 masks."""
    make, chosen = partial(dv.MaskScorer, work.model, work.shots, work.latents), work.masks(32)
    if make().backend != "fused":
        print("  the fused back end doesn't run this model")
        return
    timed = {name: partial(make(backend=name), chosen, ALPHA, BETA) for name in ("fused", "cached")}
    require_equal("The cached back end", timed["cached"](), timed["fused"]())
    seconds = interleave(timed, work.rounds)
    report("the cached back end's time over the fused one's", seconds["cached"], seconds["fused"])


def fit(work: Workload) -> None:
    """Whole fits from an empty store, on classification and on open answers."""
    for shots in (work.shots, dv.load_task("demo-past-tense").sample(8)):
        timed = {"fit": partial(dv.fit, work.model, shots, store=False)}
        seconds = interleave(timed, max(1, work.rounds // 2))["fit"]
        kind = "classification" if shots.labels else "open answers"
        report(f"seconds for a default fit on {kind}", seconds, [1] * len(seconds))


def eqr(work: Workload) -> None:
    """Extraction with an empty store, against one plain pass a rotation."""

    def plain() -> Tensor:
        names = [f"blocks.{n}.hook_attn_out" for n in range(work.model.cfg.n_layers)]
        latents = []
        for shown, (query, _) in dv.rotations(work.shots):
            tokens, _ = work.batch([work.encode(query, shown)])
            _, cache = work.model.run_with_cache(tokens, names_filter=names)
            latents.append(torch.stack([cache[name][0, -1] for name in names]))
        return torch.stack(latents).mean(0)

    def ours() -> None:
        with TemporaryDirectory() as empty:
            dv.extract_latents(work.model, work.shots, store=empty)

    require_equal("EQR", work.latents, plain())
    seconds = interleave({"ours": ours, "plain": plain}, work.rounds)
    report("EQR, times as fast as plain passes", seconds["plain"], seconds["ours"])


def inference(work: Workload) -> None:
    """Answering with a vector, against zero-shot and against ICL with and without its cache."""
    model, inputs = work.model, [row.input for row in work.task.test[:_ROWS]]
    vector = dv.fit(model, work.shots, search=dv.search.Soft(steps=2), latents=work.latents)
    methods = {
        "vector": vector,
        "zero-shot": dv.baselines.zero_shot(model, work.shots),
        "icl": dv.baselines.icl(model, work.shots),
    }

    def plain_icl() -> Tensor:
        tokens, attention = work.batch([work.encode(text, work.shots) for text in inputs[:4]])
        return model(tokens, attention_mask=attention, logits_to_keep=1)[:, -1].argmax(-1)

    firsts = [answer.first_token for answer in methods["icl"].answer(model, inputs[:4], 1)]
    require_equal("Cached ICL", torch.tensor(firsts), plain_icl(), 0)
    timed = {name: partial(method.answer, model, inputs, 16) for name, method in methods.items()}
    seconds = interleave(timed | {"plain": plain_icl}, work.rounds)
    report("a vector's time over zero-shot's", seconds["vector"], seconds["zero-shot"])
    report("times as fast as plain ICL", seconds["plain"], seconds["vector"], _ROWS / 4)
    report("times as fast as cached ICL", seconds["icl"], seconds["vector"])


def labels(work: Workload) -> None:
    """``predict`` with 200 labels of two words, against 20."""
    words = sorted({row.input for row in dv.load_task("demo-capitalize").train})[:20]
    names = [f"{first} {second}" for first in words for second in words[:10]]
    inputs, timed = [row.input for row in work.task.test[:_ROWS]], {}
    for count in (20, 200):
        vector = dv.intervention(work.model, latents=work.latents, alpha=1, labels=names[:count])
        timed[str(count)] = partial(vector.predict, work.model, inputs)
    seconds = interleave(timed, max(1, work.rounds // 2))
    report("predict's time with 200 labels over that with 20", seconds["200"], seconds["20"])


def heads(work: Workload) -> None:
    """Function Vector's sweep over all heads, against one plain pass a head (timed on one head)."""
    model, rng, cfg = work.model, random.Random(0), work.model.cfg
    means = dv.extract_latents(model, work.shots, "aha", store=False).mean(0)
    prompts = [
        work.encode(x, shuffle_outputs(shown, rng)) for shown, (x, _) in dv.rotations(work.shots)
    ]
    tokens, attention = work.batch(prompts)

    def plain(layer: int = 0, head: int | None = None) -> Tensor:
        def patch(z: Tensor, hook: object) -> Tensor:
            z[:, -1, head] = means[layer].view(cfg.n_heads, -1)[head]
            return z

        hooks = [] if head is None else [(f"blocks.{layer}.attn.hook_z", patch)]
        logits = model.run_with_hooks(
            tokens, attention_mask=attention, fwd_hooks=hooks, logits_to_keep=1
        )
        return logits[:, -1].softmax(-1)[range(len(prompts)), work.targets].mean()

    ours = partial(dv.baselines.indirect_effects, model, work.shots, means)
    effects = ours()
    top = divmod(int(effects.abs().argmax()), cfg.n_heads)
    require_equal("The largest effect", effects[top], plain(*top) - plain(), 1e-4)
    seconds = interleave({"ours": ours, "plain": partial(plain, *top)}, max(1, work.rounds // 2))
    report(
        "FV's sweep, times as fast as plain passes",
        seconds["plain"],
        seconds["ours"],
        effects.numel(),
    )


def _operations_per_mask(work: Workload) -> int:
    """Two for each weight that a token meets, and attention over the real tokens."""
    model, cfg = work.model, work.model.cfg
    names = {"attn": ("W_Q", "W_K", "W_V", "W_O"), "mlp": ("W_in", "W_gate", "W_out")}
    block = model.blocks[0]
    found = [getattr(getattr(block, part), name, None) for part in names for name in names[part]]
    weights = cfg.n_layers * sum(w.numel() for w in found if w is not None) + model.W_U.numel()
    attention = 4 * cfg.n_layers * cfg.n_heads * cfg.d_head * int(work.attention.sum())
    return 2 * weights * len(work.shots) + attention


def contrast(work: Workload) -> None:
    """``dv.contrast`` against steering-vectors, on the same texts."""
    if not find_spec("steering_vectors"):
        print("  steering_vectors isn't installed, and is left out")
        return
    from steering_vectors import train_steering_vector
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = dv.load_task("demo-antonym").train[:24]
    pairs, layer = [(text, output, text) for text, output in rows], work.model.cfg.n_layers // 2
    texts = [
        tuple(f"<|endoftext|>{dv.Template().render(text)} {one}" for one in both)
        for text, *both in pairs
    ]
    plain = AutoModelForCausalLM.from_pretrained(work.model_name, dtype=torch.float32).to(
        work.device
    )
    tokenizer = AutoTokenizer.from_pretrained(work.model_name)
    timed = {
        "ours": lambda: dv.contrast(work.model, pairs, [layer]).latents[layer],
        "theirs": lambda: train_steering_vector(plain, tokenizer, texts, [layer]).layer_activations[
            layer
        ],
    }
    ours, theirs = (run().cpu() for run in timed.values())
    require_equal("The direction", ours, theirs)
    print(f"  the largest difference from steering-vectors: {(ours - theirs).abs().max():.1e}")
    seconds = interleave(timed, work.rounds)
    report("times as fast as steering-vectors", seconds["theirs"], seconds["ours"])
