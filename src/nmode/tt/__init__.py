"""Fits of tensor trains and rings.

svd         `tt_svd`, from all entries; `unfoldings` merges modes for it, and `sketch` is a shortcut
als         `tt_als`, from some; its `starts`, the `equations` of a core, and the `sweeps`
cross       `tt_cross`, from a function
"""

from nmode.tt.als import tt_als
from nmode.tt.cross import tt_cross
from nmode.tt.svd import tt_svd

__all__ = ["tt_als", "tt_cross", "tt_svd"]
