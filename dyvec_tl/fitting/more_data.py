"""Training on more rows than a prompt holds, a minibatch at a time."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dyvec_tl.fitting.batches import Batch, BatchBuilder, HeldOut, TrainingSet, from_shots
from dyvec_tl.fitting.queries import answered_by_icl, is_copied
from dyvec_tl.methods.latents import Extractor, mean_latents
from dyvec_tl.methods.origin import Origin
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.defaults import rows_per_step
from dyvec_tl.tasks.examples import Example, Pairs, Shots
from dyvec_tl.tasks.task import Task, input_hash, input_key

_HELD_SHARE, _FEWEST_HELD, _MOST_HELD = 0.2, 4, 64
_KEPT_BATCHES = 16


@dataclass(frozen=True)
class MoreData:
    """What a fit is given besides its shots."""

    train: Shots
    unlabelled: list[str]

    @classmethod
    def checked(cls, shots: Shots, train: Pairs | None, unlabelled: Iterable[str] | None) -> Self:
        if isinstance(train, Task):
            raise ValueError(f"Got the task {train.name!r} for train=. Pass its .train instead.")
        if isinstance(unlabelled, str):
            raise ValueError("unlabelled= takes a list of inputs, not one string.")
        rows = Shots(() if train is None else list(train), shots.labels)
        inputs = [] if unlabelled is None else list(unlabelled)
        if wrong := [text for text in inputs if not isinstance(text, str) or not text.strip()]:
            raise ValueError(f"unlabelled= takes inputs as text, but one is {wrong[0]!r:.60}.")
        for name, given, found in [("train", train, rows), ("unlabelled", unlabelled, inputs)]:
            if given is not None and not found:
                raise ValueError(f"{name}= is empty. Leave it out to fit without it.")
        return cls(rows, inputs)

    def origin(self, config: FitConfig, training: TrainingSet) -> Origin:
        """The origin of a vector that was fitted with these rows."""
        return Origin(
            train=tuple(input_hash(row.input) for row in self.train),
            unlabelled=tuple(map(input_hash, self.unlabelled)),
            seed=config.seed,
            shots_per_prompt=config.shots_per_prompt,
            unread=training.unread,
        )


def with_more_data(
    builder: BatchBuilder, config: FitConfig, shots: Shots, more: MoreData, given: Tensor | None
) -> TrainingSet:
    """The first group of shots, as in any fit, and then all the other rows in a random order."""
    extractor, rng = builder.extractor, random.Random(config.seed)
    hold_out = config.selection == "held-out"
    prompt = shots.in_groups(config.shots_per_prompt)[0]
    size, steps = rows_per_step(config.search), getattr(config.search, "steps", None)
    most = steps and steps * size

    shown = {input_key(shot.input) for shot in prompt}
    rows = [r for r in dict.fromkeys([*more.train, *shots]) if input_key(r.input) not in shown]
    rng.shuffle(rows)
    rows, held = _split(rows) if hold_out else (rows, [])
    held_out = HeldOut([], held, prompt, are_labelled=bool(held))

    apart = {input_key(row.input) for row in held}
    unread = tuple(n for n, shot in enumerate(shots) if input_key(shot.input) in apart)
    if given is None and len(shots) > len(prompt):
        read = Shots([shot for n, shot in enumerate(shots) if n not in unread], shots.labels)
        how = config.site, config.shots_per_prompt, config.answer_latents
        given = mean_latents(extractor.rotated(read, *how))
    base = from_shots(builder, config, prompt, given, hold_out=False)

    known = {input_key(row.input) for row in (*shots, *more.train)}
    texts = [t for key, t in {input_key(t): t for t in more.unlabelled}.items() if key not in known]
    rng.shuffle(texts)
    answered = answered_by_icl(extractor.adapter, extractor.encoder, prompt, texts[:most])
    if config.objective.skip_copies:
        answered = [row for row in answered if not is_copied(row, prompt)]
    if hold_out and not held:
        answered, held = _split(answered)

    rows = rng.sample([*rows, *answered], len(rows) + len(answered))[:most]
    for row in rows:  # So that a row which is too long is refused now, and not in mid-search.
        extractor.encoder.prompt(row.input, prompt if config.objective.needs_icl else ())
    # ICL's logits for so many rows are too large to store.
    unstored = replace(builder, extractor=Extractor(extractor.adapter, config.template, False))

    def make(rows: list[Example]) -> Batch:
        return unstored.batch(*unstored.rows([rows], prompt, base.latents))

    batches = _Minibatches(list(base.batches), _dealt(rows, size), make, steps)
    held_out = replace(held_out, batches=list(map(make, _dealt(held, 16))), rows=held)
    kept = held_out if held else None
    return replace(base, batches=batches, held_out=kept, is_streamed=True, unread=unread)


class _Minibatches(Sequence[Batch]):
    """Batches that are made when they are asked for. The first few keep their prefixes, if the
    search has enough ``steps`` to come back to them.
    """

    def __init__(
        self,
        first: list[Batch],
        rows: list[list[Example]],
        make: Callable[[list[Example]], Batch],
        steps: int | None,
    ) -> None:
        self._kept, self._skip = dict(enumerate(first)), len(first)
        self._rows, self._make = rows, make
        self._to_keep = min(_KEPT_BATCHES, steps - len(self) if steps else len(self))

    def __len__(self) -> int:
        return self._skip + len(self._rows)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Batch:  # type: ignore[override]
        if number in self._kept:
            return self._kept[number]
        with torch.no_grad():
            batch = self._make(self._rows[number - self._skip])
        if number < self._to_keep:
            self._kept[number] = batch
        return batch


def _split(rows: list[Example]) -> tuple[list[Example], list[Example]]:
    """The rows to train on, and those to hold out. No input is on both sides."""
    count = min(_MOST_HELD, int(_HELD_SHARE * len(rows)))
    held = rows[:count] if count >= _FEWEST_HELD else []
    inputs = {input_key(row.input) for row in held}
    return [row for row in rows if input_key(row.input) not in inputs], held


def _dealt(rows: list[Example], size: int) -> list[list[Example]]:
    count = -(-len(rows) // size)
    return [rows[first::count] for first in range(count)]
