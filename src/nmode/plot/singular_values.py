"""The singular values of a Tucker model."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from nmode.algebra import multi_mode_product, unfold
from nmode.models.labels import axis_labels
from nmode.models.tucker import TuckerTensor
from nmode.plot import canvas

_MAX_LINEAR_RANK = 40


def spectra(model: TuckerTensor, *, ax: Axes | None = None) -> Axes:
    """Draw the singular values of each unfolding of a Tucker model, to choose its ranks.

    Those of the data itself are the ones of `nmode.hosvd(x, x.shape)`.

    Example:
        >>> import numpy as np, nmode
        >>> model = nmode.TuckerTensor(np.diag([3.0, 2.0]), [np.eye(2), None])
        >>> nmode.plot.spectra(model).lines[0].get_ydata()
        array([3., 2.])
    """
    model = canvas.checked_model(model, TuckerTensor)
    ax, model = canvas.panel(ax), model.to("numpy")
    # Orthonormal factors change no singular value, so only the R of each factor's QR counts.
    triangles = [None if f is None else np.linalg.qr(f, mode="r") for f in model.factors]
    core, modes = multi_mode_product(model.core, triangles), range(model.ndim)
    values = [np.linalg.svdvals(unfold(core, mode)) for mode in modes]
    lines = [
        ax.plot(np.arange(len(v)) + 1, v, marker=marker, markersize=4, fillstyle="none", lw=1)[0]
        for v, marker in zip(values, cycle("os^D"))
    ]
    ax.set(xlabel="rank", ylabel="singular value")
    canvas.whole_ticks(ax.xaxis)
    if max(model.ranks) > _MAX_LINEAR_RANK:  # the first few values matter most
        ax.set_xscale("log")
        canvas.round_log_ticks(ax.xaxis)
    canvas.log_if_wide(ax, np.concatenate(values))
    canvas.legend(ax, lines, [axis_labels(model, mode)[0] for mode in modes], loc="upper right")
    return ax
