"""The errors and warnings that a caller may want to tell from the rest."""


class NotApplicableError(ValueError):
    """A method can't be used with this task or this model. Comparisons list it as skipped."""


class SlowPathWarning(UserWarning):
    """The cached path isn't exact on this model, so a slower one is in use."""


class CollapseWarning(UserWarning):
    """A method gives nearly every row the same label."""
