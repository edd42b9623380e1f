"""Moved to `truncation`."""

from nmode.tucker.truncation import compress, leading_vectors

__all__ = ["compress", "leading_vectors"]
