from nmode_backends.base import with_functions

__all__ = ["with_functions"]
