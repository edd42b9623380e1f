"""Multilinear algebra on dense arrays."""

from nmode.algebra.products import khatri_rao, mode_product, multi_mode_product

__all__ = ["khatri_rao", "mode_product", "multi_mode_product"]
