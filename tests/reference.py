"""DyVec written plainly, on Hugging Face forward hooks. It shares no code with the engine."""

from contextlib import contextmanager

import torch

_PATHS = {
    "gpt2": ("transformer.h", "attn.c_proj"),
    "gptj": ("transformer.h", "attn.out_proj"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense"),
}


class Reference:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        self.kind = model.config.model_type
        stack, self.projection = _PATHS.get(self.kind, ("model.layers", "self_attn.o_proj"))
        self.blocks = model.get_submodule(stack)

    def encode(self, query, demonstrations=(), answer=""):
        text = "".join(f"Q: {x}\nA: {y}\n\n" for x, y in demonstrations) + f"Q: {query}\nA:{answer}"
        first = self.tokenizer.convert_tokens_to_ids("<|endoftext|>")
        return [first, *self.tokenizer(text, add_special_tokens=False).input_ids]

    def answer_tokens(self, query, output):
        return self.encode(query, answer=" " + output)[len(self.encode(query)) :]

    @contextmanager
    def hooks(self, site, function):
        """``function(layer, activation)`` returns the activation to go on with."""
        handles = []
        for layer, block in enumerate(self.blocks):
            module = block.get_submodule(self.projection)
            if site == "aha":
                handle = module.register_forward_pre_hook(
                    lambda _, x, i=layer: (function(i, x[0]),)
                )
            else:
                if site == "block":
                    module = block
                elif site == "mlp":
                    module = getattr(block, "post_feedforward_layernorm", block.mlp)
                elif self.kind == "gemma2":
                    module = block.post_attention_layernorm
                handle = module.register_forward_hook(
                    lambda _, __, y, i=layer: (
                        (function(i, y[0]), *y[1:]) if isinstance(y, tuple) else function(i, y)
                    )
                )
            handles.append(handle)
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    @torch.no_grad()
    def latent(self, tokens, site):
        seen = []
        with self.hooks(site, lambda _, x: (seen.append(x[0, -1].clone()), x)[1]):
            self.model(torch.tensor([tokens]))
        return torch.stack(seen)

    def latents(self, shots, site):
        prompts = [self.encode(shots[n][0], shots[:n] + shots[n + 1 :]) for n in range(len(shots))]
        return torch.stack([self.latent(tokens, site) for tokens in prompts])

    @torch.no_grad()
    def answer_latents(self, shots, site):
        found = []
        for n, (query, output) in enumerate(shots):
            prompt, answer = (
                self.encode(query, shots[:n] + shots[n + 1 :]),
                self.answer_tokens(query, output),
            )
            each = [self.latent(prompt + answer[: k + 1], site) for k in range(len(answer))]
            found.append(torch.stack(each).mean(0))
        return torch.stack(found)

    def span(self, query, demonstrations):
        """The demonstrations lie between the first token and the query's own tokens."""
        return 1, len(self.encode(query, demonstrations)) - len(self.encode(query)) + 1

    @contextmanager
    def attending(self, masks):
        """Give each layer its own ``[head, query, key]`` mask."""
        handles = []
        for block, seen in zip(self.blocks, masks, strict=True):
            mask = {"attention_mask": torch.zeros(seen.shape).masked_fill(~seen, -1e30)[None]}
            attention = block.get_submodule(self.projection.split(".")[0])
            handles.append(
                attention.register_forward_pre_hook(
                    lambda _, args, kwargs, mask=mask: (args, kwargs | mask), with_kwargs=True
                )
            )
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def swapped_logits(self, shots, rival, tail, reads, roles=None):
        """``swap`` on two sets of demonstrations."""
        (own, own_roles), (other, other_roles) = self.with_roles(shots), self.with_roles(rival)
        named = [roles is None or role in roles for role in other_roles + own_roles]
        return self.swap(own, other, tail, reads, named)

    def swap(self, own, other, tail, reads, named=None):
        """The logits on ``tail``, the query's and answer's tokens, with a mask for each head.

        The rival's prefix, the task's and the tail are one sequence. ``reads`` is binary.
        """
        places = [*range(len(own) - len(other), len(own)), *range(len(own) + len(tail))]
        if self.kind == "gpt2":
            end = len(own if reads.mean() >= 0.5 else other)
            places = [*range(len(other)), *range(len(own)), *range(end, end + len(tail))]
        position = torch.tensor(places) - min(places)
        part = torch.tensor([0] * len(other) + [1] * len(own) + [2] * len(tail))
        named = torch.tensor((named or [True] * len(other + own)) + [True] * len(tail))
        reading, rest = (part == 2) | ((part == 1) == named), part != 1
        order, window = torch.arange(len(part)), getattr(self.model.config, "sliding_window", None)
        near = (order[:, None] >= order) & (position[:, None] - position < (window or 10**6))
        masks = []
        for heads in reads.bool():
            from_tail = torch.where(heads[:, None, None], reading, rest)
            masks.append(near & torch.where(part[:, None] == 2, from_tail, part[:, None] == part))
        tokens = torch.tensor([other + own + tail])
        with self.attending(masks):
            options = {"position_ids": position[None], "attention_mask": torch.ones_like(tokens)}
            return self.model(tokens, use_cache=False, **options).logits[0, -len(tail) :]

    def with_roles(self, shots):
        """A few-shot prompt's tokens before its query, and each one's role."""
        tokens, roles = self.encode("a", shots)[: self.span("a", shots)[1]], ["format"]
        for x, y in shots:
            pieces = [("Q:", "format"), (f" {x}", "input"), ("\nA:", "format"), (f" {y}", "answer")]
            for text, role in [*pieces, ("\n", "format"), ("\n", "format")]:
                roles += [role] * len(self.tokenizer(text, add_special_tokens=False).input_ids)
        assert len(roles) == len(tokens)
        return tokens, roles

    def rewritten_logits(self, source, shots, tail, gates):
        """The logits on ``tail`` after ``shots``, whose answer tokens have had their means moved.

        ``gates`` has a column for each head, and a last one for the MLP. A gate of 1 takes the mean
        of ``source``'s answer tokens, and a gate of 0 keeps that of the shots' own.
        """

        def means(shown, site):
            tokens, roles = self.with_roles(shown)
            where, seen = [n for n, role in enumerate(roles) if role == "answer"], []
            with self.hooks(site, lambda _, x: (seen.append(x[0, where].mean(0)), x)[1]):
                self.model(torch.tensor([tokens]))
            return where, torch.stack(seen)

        def rewriting(site, opened):
            (where, own), (_, other) = means(shots, site), means(source, site)
            opened = opened.repeat_interleave(own.shape[1] // opened.shape[1], 1)

            def rewrite(layer, x):
                x, wanted = x.clone(), own[layer].lerp(other[layer], opened[layer])
                x[0, where] += wanted - x[0, where].mean(0)
                return x

            return self.hooks(site, rewrite)

        heads, mlps = rewriting("aha", gates[:, :-1]), rewriting("mlp", gates[:, -1:])
        with heads, mlps:
            tokens = torch.tensor([self.with_roles(shots)[0] + tail])
            return self.model(tokens).logits[0, -len(tail) :]

    def logits(self, tokens, edit=None, positions=(-1,)):
        """``edit`` is (site, latents, mask, alpha, beta), and then any answer latents."""
        if edit is None:
            return self.model(torch.tensor([tokens])).logits[0]
        on_cpu = (part.cpu() if torch.is_tensor(part) else part for part in edit)
        site, latents, mask, alpha, beta, *answer = on_cpu

        def inject(layer, x):
            gate = mask[layer].repeat_interleave(x.shape[-1] // mask.shape[1])
            out = x.clone()
            for p in positions:
                latent = (answer[0] if answer and p != positions[0] else latents)[layer]
                out[0, p] = (1 - gate) * x[0, p] + gate * (alpha * x[0, p] + beta * latent)
            return out

        with self.hooks(site, inject):
            return self.model(torch.tensor([tokens])).logits[0]

    def log_prob(self, prompt, answer, edit=None, steer="prompt"):
        tokens, last = prompt + answer[:-1], len(prompt) - 1
        positions = range(last, len(tokens)) if steer == "all" else [last]
        log_probs = self.logits(tokens, edit, positions)[last:].log_softmax(-1)
        return log_probs[range(len(answer)), answer].sum()

    def loss(self, shots, edit):
        each = [self.log_prob(self.encode(x), self.answer_tokens(x, y)[:1], edit) for x, y in shots]
        return -torch.stack(each).mean()

    @torch.no_grad()
    def generate(self, prompt, n, edit=None, steer="prompt"):
        tokens, last = list(prompt), len(prompt) - 1
        for _ in range(n):
            positions = range(last, len(tokens)) if steer == "all" else [last]
            tokens.append(int(self.logits(tokens, edit, positions)[-1].argmax()))
        return tokens[len(prompt) :]

    @torch.no_grad()
    def label_scores(self, query, labels, edit=None, demonstrations=()):
        prompt = self.encode(query, demonstrations)
        return torch.stack(
            [self.log_prob(prompt, self.answer_tokens(query, y), edit) for y in labels]
        )


def edit_of(vector):
    answer = [] if vector.answer_latents is None else [vector.answer_latents]
    return vector.site, vector.latents, vector.mask, vector.alpha, vector.beta, *answer
