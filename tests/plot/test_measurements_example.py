import numpy as np
import pytest

import nmode


def test_the_example_finds_the_three_dyes(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    pytest.importorskip("narwhals")
    pytest.importorskip("pandas")
    from matplotlib import pyplot

    from examples import measurements

    measurements.main(tmp_path)
    pyplot.close("all")
    spectra = nmode.factor_table(nmode.load(tmp_path / "model.npz"), "wavelength (nm)")
    assert sorted(spectra.idxmax()) == [470, 540, 610]
    for name in ("rank_choice", "factors", "residuals"):
        assert np.ptp(pyplot.imread(tmp_path / f"{name}.png")) > 0
