"""Whether the tests show a circuit, and the sentences that say so."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import dyvec_tl as dv
from dyvec_tl.tasks.examples import accepted
from interp.analyses import arms

Tested = Sequence[Mapping[str, arms.Results]]
"""For the task and then for the rival, the results of each arm's draws."""


def percent(draws: arms.Results) -> str:
    return "{:.0%} [{:.0%}, {:.0%}]".format(*arms.accuracy(draws))


def leniently(result: dv.Evaluation) -> dv.Evaluation:
    """Count an answer that begins rightly, since only demonstrations show where it should end."""

    def cut(prediction: str, row: dv.Example) -> str:
        start = re.match(rf"({'|'.join(map(re.escape, accepted(row.output)))})(?!\w)", prediction)
        return start[0] if start else prediction

    return replace(result, predictions=list(map(cut, result.predictions, result.rows)))


def beats(first: dv.Evaluation, draws: arms.Results) -> bool:
    return arms.difference(draws, first).high < 0


def why_no_search(results: Mapping[str, arms.Results]) -> str | None:
    """Why the task can have no circuit, if ICL and zero-shot alone show that."""
    (icl,), zero_shot = results["ICL"], [leniently(results["zero-shot"][0])]
    floor = max(Counter(row.output for row in icl.rows).values()) / icl.n
    score = f"ICL gets {percent([icl])} of {icl.n} test rows right"
    if icl.interval[0] <= floor:
        return (
            f"The model isn't shown to do this task. {score}, and the best constant answer gets "
            f"{floor:.0%}. Try a larger model, more shots or more rows."
        )
    if not beats(icl, zero_shot):
        return (
            f"The task isn't shown to need demonstrations. {score}, and with no demonstrations "
            f"{percent(zero_shot)} of the answers begin rightly."
        )
    return None


def why_no_circuit(tested: Tested, rival: str, size: int) -> str | None:
    """Why the chosen heads aren't shown to decide, if they aren't."""
    for whose, results in zip(("the task", "the rival"), tested, strict=True):
        if not beats(results["ICL"][0], results["no heads"]):
            return (
                f"The demonstrations aren't shown to decide between the task and its rival, "
                f"{rival}. The model scores {percent(results['ICL'])} on {whose} with its own, and "
                f"{percent(results['no heads'])} with the other's. Try another rival."
            )
    for whose, results in zip(("the task", "the rival"), tested, strict=True):
        for control in ("no heads", "other heads"):
            if not beats(results["chosen heads"][0], results[control]):
                return (
                    f"The {size} heads that were chosen on training rows aren't confirmed on test "
                    f"rows. They score {percent(results['chosen heads'])} on {whose}, against "
                    f"{percent(results[control])} for {control}. The rival was {rival}."
                )
        none, chosen, icl = (results[arm] for arm in ("no heads", "chosen heads", "ICL"))
        if chosen[0].accuracy < (none[0].accuracy + icl[0].accuracy) / 2:
            return (
                f"No few heads decide between the task and {rival}. The best {size} score "
                f"{percent(chosen)} on {whose}, which is less than half way from {percent(none)} "
                f"for no heads to {percent(icl)} for ICL."
            )
    return None


def describe(tested: Tested, rival: str, heads: Sequence[str], total: int) -> str:
    task, other = ({arm: percent(draws) for arm, draws in one.items()} for one in tested)
    names = ", ".join(heads[:12]) + f" and {len(heads) - 12} more" * (len(heads) > 12)
    return (
        f"Against the rival of {rival}, {len(heads)} of the {total} heads "
        f"{'decides' if len(heads) == 1 else 'decide'} which task the model does: {names}. "
        f"When only they read the task's demonstrations, it gets {task['chosen heads']} of the "
        f"task's test rows right, against {task['ICL']} for ICL and {task['other heads']} for as "
        f"many other heads. When only they read the rival's, it gets {other['chosen heads']} of "
        f"the rival's right, against {other['ICL']} and {other['other heads']}."
    )
