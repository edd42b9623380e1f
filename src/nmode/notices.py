"""The warnings that a fit can give."""

import inspect
import warnings


class ConvergenceWarning(UserWarning):
    """`max_iter` ended a fit that was still improving by more than `tol`."""


class DegeneracyWarning(UserWarning):
    """CP components grow and cancel each other: a best fit of this rank may not exist."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line outside nmode."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("nmode.", "torch._dynamo")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
