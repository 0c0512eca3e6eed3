"""The errors and warnings that a caller may want to tell from the rest."""


class NotApplicableError(ValueError):
    """A method can't be used with this task or this model. Comparisons list it as skipped."""


class NoGradientError(NotApplicableError):
    """The model gives no gradient. A fit with the ``"reinforce"`` search goes on without one."""


class SlowPathWarning(UserWarning):
    """No fast back end is exact on this model, so a slower one is in use."""


class CollapseWarning(UserWarning):
    """A method gives nearly every row the same label."""


class UnsuitedError(Exception):
    """A fast back end can't run this model. The message is a clause that says why."""
