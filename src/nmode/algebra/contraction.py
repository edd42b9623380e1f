from nmode.algebra.mttkrp import dense_mttkrp

__all__ = ["dense_mttkrp"]
