"""Sparse tensors in coordinate form: their storage, and their products with matrices."""
