"""Warning of open answers that no method could be scored right on."""

import warnings

from dyvec_tl.prompts.encoder import Encoder
from dyvec_tl.tasks.examples import Shots


def warn_of_unreachable(encoder: Encoder, rows: Shots, what: str) -> None:
    if rows.labels is not None:
        return
    found = [(row, reason) for row in rows if (reason := encoder.unreachable(*row))]
    if found:
        row, reason = found[0]
        warnings.warn(
            f"{len(found)} of {len(rows)} {what} have an answer that can never be scored right, "
            f"such as {row.output[:40]!r}: {reason}. Change the template, or those answers.",
            stacklevel=3,
        )
