"""Running every test on one vector."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.cli.terminal import printable
from dyvec_tl.evaluation.rows import fair_test
from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.models.heads import Heads
from interp.analyses import arms, sources
from interp.analyses.faithfulness import faithfulness, placement
from interp.analyses.heads import compare_heads, head_scores
from interp.analyses.lens import logit_lens
from interp.analyses.maps import attribution_map
from interp.analyses.necessity import necessity
from interp.analyses.portability import portability
from interp.analyses.positions import Map, Mapped, as_method, mask_of, sites_of, strongest_columns
from interp.analyses.sources import controls
from interp.analyses.stability import for_task, own_fit, stability
from interp.analyses.strength import strength_sweep
from interp.auditing import notes
from interp.auditing.findings import Findings, too_dense
from interp.auditing.page import render

# Fewer than each analysis's own defaults, since an audit runs them all.
_STRENGTHS = (0, 0.5, 1, 1.5, 2)
_FORMATS = (
    "Input: {input}\nOutput: {output}",
    "{input} -> {output}",
    "When I see {input}, I write {output}.",
)


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """Every test's result for one vector.

    Attributes:
        results: What each analysis returned, under its name in ``interp``.
        skipped: Why each of the others doesn't apply.
        notes: What to bear in mind. The first says whether the model can do the task at all.
    """

    vector: arms.Steered
    task: dv.Task
    results: dict[str, Any]
    skipped: dict[str, str]
    notes: tuple[str, ...]

    @property
    def findings(self) -> pd.DataFrame:
        """Each ``claim``, its ``verdict``, the ``evidence`` in words, and a short ``test`` name.

        A verdict is ``"shown"``, ``"contradicted"``, ``"not shown"`` or ``"not tested"``.
        """
        return pd.DataFrame(Findings(self.vector, self.task, self.results, self.skipped).all())

    def to_html(self) -> str:
        """One page, which needs no other file and no network."""
        return render(self)

    def save(self, path: StrPath) -> None:
        """Write the page. If that fails, a file already at ``path`` is kept."""
        with atomic_write(path) as scratch:
            scratch.write_text(self.to_html(), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        lines = [
            f"{r.verdict.capitalize()}: {r.claim} {r.evidence}" for r in self.findings.itertuples()
        ]
        return "\n".join(map(printable, [*self.notes[:1], *lines, *self.notes[1:]]))


def audit(
    model: Any,
    vector: Mapped | Heads,
    task: dv.Task,
    *,
    limit: int | None = None,
    others: Iterable[dv.Task] | None = None,
    refits: int | None = None,
    seed: int = 0,
    metric: arms.Metric = "log-prob",
    on_step: Callable[[str], object] | None = None,
    tokenizer: Any = None,
) -> Audit:
    """Run every test of a vector on the task's test rows, and give a verdict on each claim.

    Args:
        vector: Any intervention, swap or circuit. A stored map, or a list of heads, gets training
            rows as its shots.
        limit: Use a seeded sample of so many test rows. Rows that the vector learned from are
            always left out.
        others: Other tasks, for necessity and the controls. The default is the demo tasks.
        refits: How many more fits to test the mask's stability on. The default is 1, or 0 if the
            vector holds no fit to repeat.
        metric: What the verdicts rest on: any ``score`` of ``dv.evaluate``.
        on_step: Called with each analysis's name, before it runs.
    """
    if limit is not None:
        check_count("limit", limit)
    adapter, whole = dv.adapt(model, tokenizer), task
    announce = on_step or (lambda _: None)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        given = for_task(adapter, vector, task, seed)
        method = as_method(given, adapter)
        task = fair_test(task, [method], limit, seed)
        own_rows, tasks = [*method.shots, *task.train, *task.test], []
        if isinstance(method, dv.Intervention):
            tasks = sources.other_tasks(others, own_rows, "others")
        refits = _refits(adapter, method, refits)
        announce("evaluate")
        results: dict[str, Any] = {"evaluate": _evaluate(adapter, method, task.test, metric)}
    is_able, opening = notes.ability(results["evaluate"])
    if not is_able:  # Said at once, so that the user needn't wait for the rest.
        warnings.warn(opening, stacklevel=2)
    skipped = _inapplicable(method)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as later:
        for name, step in _steps(adapter, given, task, tasks, refits, seed, metric).items():
            if name not in skipped:
                announce(name)
                try:
                    results[name] = step()
                except dv.NotApplicableError as reason:
                    skipped[name] = str(reason)
                except Exception as error:  # One step's failure mustn't lose the others' work.
                    skipped[name] = f"It failed with {type(error).__name__}: {error}"
                    warnings.warn(f"The step {name} wasn't run. {skipped[name]}", stacklevel=2)
    said = [str(one.message) for one in caught + later if issubclass(one.category, UserWarning)]
    remarks = [
        *notes.on_results(results),
        *notes.on_tasks(whole, task, tasks),
        *said,
    ]
    return Audit(method, task, results, skipped, tuple(dict.fromkeys([opening, *remarks])))


def _evaluate(
    adapter: dv.Adapter, vector: arms.Steered, rows: list[dv.Example], metric: arms.Metric
) -> dict[str, dv.Evaluation]:
    scores = ["accuracy", metric]
    prompts = {"zero-shot": arms.zero_shot(vector)}
    prompts |= {"ICL": arms.few_shot(vector)} if vector.shots else {}
    own = dv.evaluate(adapter, vector, rows, score=scores)  # It warns of a collapse onto one label.
    return {"vector": own} | dv.evaluate_each(
        adapter, prompts, rows, stop_when_wrong=True, score=scores
    )


def _steps(
    adapter: dv.Adapter,
    audited: Any,
    task: dv.Task,
    others: list[dv.Task],
    refits: int,
    seed: int,
    metric: arms.Metric,
) -> dict[str, Callable[[], Any]]:
    vector: Any = as_method(audited, adapter)  # A step that needs latents refuses a swap.
    rows = task.test
    given, how = (adapter, vector, rows), dict[str, Any](seed=seed, metric=metric)
    steps: dict[str, Callable[[], Any]] = {
        "faithfulness": lambda: faithfulness(
            *given, _sizes(vector), rankings=_rankings(vector), draws=2, **how
        ),
        "placement": lambda: placement(*given, **how),
        "necessity": lambda: necessity(adapter, _to_ablate(vector), rows, others, **how),
        # Draws of noise differ so much that five of them often hide a true effect.
        "controls": lambda: controls(*given, others, draws=10, **how),
        "attribution_map": lambda: attribution_map(*given),
        "portability": lambda: portability(*given, _FORMATS, metric=metric),
        "strength_sweep": lambda: strength_sweep(*given, _STRENGTHS, metric=metric),
        "logit_lens": lambda: logit_lens(adapter, vector, rows=rows[:4], seed=seed),
        "head_scores": lambda: head_scores(adapter, [task], template=vector.template, seed=seed),
        "stability": lambda: stability(adapter, audited, task, refits=refits, **how),
    }
    if isinstance(vector, dv.MaskedICL):
        steps["compare_heads"] = lambda: compare_heads(adapter, vector, seed=seed)
    return steps


def _to_ablate(vector: Any) -> arms.Steered:
    """Ablating half of all positions breaks ICL wherever they lie, so a dense mask is cut down."""
    columns = strongest_columns(vector)
    return vector if columns is None else vector.replace(mask=columns)


def _rankings(vector: Any) -> dict[str, Map]:
    if strongest_columns(vector) is None:
        return {}
    return {"effects": vector.effects.masked_fill(vector.mask == 0, -math.inf)}


def _sizes(vector: arms.Steered) -> list[int]:
    """No size is more than about three times the last. A dense vector's begin lower."""
    mask = mask_of(vector)
    used, total = max(1, int(mask.count_nonzero())), mask.numel()
    steps = max(1, min(4, round(math.log(total / used, 3))))
    above = [round(used * (total / used) ** (n / steps)) for n in range(steps + 1)]
    below = [3] if strongest_columns(vector) is None else [27, 9, 3]
    return [0, *(math.ceil(used / times) for times in below), *above]


def _refits(adapter: dv.Adapter, vector: arms.Steered, given: int | None) -> int:
    can_refit = own_fit(adapter, vector) is not None
    if given is None:
        return int(can_refit)
    check_count("refits", given, 0)
    if given and not can_refit:
        raise ValueError("This vector holds no fit that can be repeated, so refits must be 0.")
    return given


def _inapplicable(vector: arms.Steered) -> dict[str, str]:
    skipped: dict[str, str] = {}
    if len(sites_of(vector)) > 1:
        reason = "The vector edits several sites, so it has no one mask to rank."
        skipped |= dict.fromkeys(("faithfulness", "placement", "attribution_map"), reason)
    elif dense := too_dense(vector):
        skipped["placement"] = dense
    if not vector.shots:
        skipped["necessity"] = "The vector holds no shots to make few-shot prompts from."
    return skipped
