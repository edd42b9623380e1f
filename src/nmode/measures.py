"""Norms, inner products and MTTKRPs of any kind of tensor."""

__all__: list[str] = []
