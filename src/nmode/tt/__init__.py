"""Fits of tensor trains: `svd` from all entries, `als` from some, and `cross` from a function."""

from nmode.tt.als import tt_als
from nmode.tt.cross import tt_cross
from nmode.tt.svd import tt_svd

__all__ = ["tt_als", "tt_cross", "tt_svd"]
