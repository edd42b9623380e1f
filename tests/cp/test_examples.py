import numpy as np
import pytest

from examples import sugar


def test_sugar(data_dir):
    model, scores, held_out_error, correlation = sugar.main(data_dir / "dense/sugar.npz")
    assert min(part.min() for part in (*model.factors, scores)) >= 0
    for spectrum in model.factors[1].T:
        peak = spectrum.argmax()
        assert np.all(np.diff(spectrum[: peak + 1]) >= 0)
        assert np.all(np.diff(spectrum[peak:]) <= 0)
    assert model.info.converged
    assert held_out_error < 1.2 * model.info.error < 0.05
    assert correlation > 0.7


def test_demo(capsys):
    pytest.importorskip("tensorly")
    from examples import demo

    cp, tucker, clustering = demo.main()
    assert cp.info.converged
    assert tucker.info.error <= 0.05
    assert clustering.info.mismatches < 0.0105 * 300 * 200 * 60
    assert len(capsys.readouterr().out.splitlines()) == 3
