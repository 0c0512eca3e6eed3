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

    def logits(self, tokens, edit=None, positions=(-1,)):
        """``edit`` is (site, latents, mask, alpha, beta)."""
        if edit is None:
            return self.model(torch.tensor([tokens])).logits[0]
        site, latents, mask, alpha, beta = edit

        def inject(layer, x):
            gate = mask[layer].repeat_interleave(x.shape[-1] // mask.shape[1])
            out = x.clone()
            for p in positions:
                out[0, p] = (1 - gate) * x[0, p] + gate * (alpha * x[0, p] + beta * latents[layer])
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
    return vector.site, vector.latents, vector.mask, vector.alpha, vector.beta
