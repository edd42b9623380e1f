from nmode.models.base import Measurable

__all__ = ["Measurable"]
