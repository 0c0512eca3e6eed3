"""Refusing open answers that no method could be scored right on."""

from dyvec_tl.prompts.encoder import Encoder
from dyvec_tl.tasks.examples import Shots, accepted


def check_reachable(encoder: Encoder, rows: Shots, what: str) -> None:
    """A vector would learn to give such an answer, and then be cut off before its end."""
    if rows.labels is not None:
        return
    reasons = [
        [encoder.unreachable(text, one) for one in accepted(output)] for text, output in rows
    ]
    if found := [(row, own[0]) for row, own in zip(rows, reasons, strict=True) if all(own)]:
        row, reason = found[0]
        raise ValueError(
            f"{len(found)} of {len(rows)} {what} have an answer that can never be scored right, "
            f"such as {row.output[:40]!r}: {reason}. Change the template, or those answers."
        )
