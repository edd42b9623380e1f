"""The cells of a binary tensor that were not observed, and so cost nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nmode.boolean.slices import Slices


class Holes(NamedTuple):
    """The holes or the observed cells, held as the ones of a second tensor.

    Attributes:
        listed: That tensor.
        lists_observed: Whether it marks the observed cells.
        share: The share of the user's cells that are observed.
    """

    listed: Slices
    lists_observed: bool
    share: float

    def observed(self, listed: Any, cells: Callable[[], Any]) -> Any:
        """The observed cells of some regions, from their listed ones and, if needed, all."""
        return listed if self.lists_observed else cells() - listed
