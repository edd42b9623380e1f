"""Gradients of a fit, taken at its solution."""


def with_gradient(intake, model):
    """Return the finished `model` as a function of `intake.tracked`."""
    raise NotImplementedError
