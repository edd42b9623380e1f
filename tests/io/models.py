"""One model of each kind. The files in format1/ hold these, so neither may ever change."""

import dataclasses
import datetime as dt
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

import nmode

ODD_LABELS = (
    *(None, True, 2**70, np.inf, 1j, b"\xff", Decimal("1.10"), UUID(int=1), Path("a/b")),
    *(dt.date(2024, 2, 29), dt.time(9, 30), dt.timedelta(1, 2, 3), np.datetime64("2024-01")),
    dt.datetime(2024, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
)


def ramp(*shape, dtype=np.float64):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype) / 8


def models():
    days = np.array(["2024-01-01", "2024-01-02", "2024-01-03"], "M8[D]")
    labels = {"mode_names": ["site", "día", "$_"], "mode_labels": [["007", ("a", 1)], days, None]}
    errors = np.array([0.5, 0.25])
    return {
        "cp": nmode.CPTensor(
            ramp(2),
            [ramp(2, 2), ramp(3, 2), ramp(4, 2)],
            info=nmode.FitInfo(
                error=0.1,
                converged=True,
                iterations=2,
                history=(0.3, 0.1),
                missing=3,
                starts=4,
                starts_at_best=2,
                nonnegative=(0, 1),
                ridge=0.5,
                fixed_modes=(2,),
            ),
            **labels,
        ),
        "cp_batch": nmode.CPTensor(
            ramp(2, 1, dtype=np.float32),
            [ramp(2, 3, 1, dtype=np.float32), ramp(2, 4, 1, dtype=np.float32)],
            info=nmode.FitInfo(errors, errors < 0.3, 2, (2 * errors, errors)),
            **labels,
        ),
        "tucker": nmode.TuckerTensor(
            1j * ramp(1, 14),
            [1j * ramp(2, 1), None],
            mode_labels=[[0.5, 1.5], ODD_LABELS],
        ),
        "boolean_cp": nmode.BooleanCP([ramp(2, 2) > 0.2, ramp(3, 2) < 0.5]),
        "boolean_clustering": nmode.BooleanClustering(
            [np.eye(2), ramp(3, 2) > 0.2, ramp(4, 2) < 0.5],
            mode=0,
            info=nmode.BooleanInfo(mismatches=3, ones=9, similarity=0.875, missed=1, weight=2.0),
            **labels,
        ),
        "sparse": nmode.SparseTensor(
            [[0, 1], [2, 0], [3, 3]], ramp(2), (2, 3, 4), fill_value=np.nan, **labels
        ),
    }


def pandas_model():
    import pandas as pd

    labels = [
        pd.Timestamp("2024-01-01 00:00:00.000000001", tz="Asia/Tokyo"),
        pd.Timedelta(1, "ns"),
        pd.Period("2024Q1"),
        pd.Interval(0, 5),
    ]
    return nmode.CPTensor(None, [ramp(4), ramp(1)], mode_labels=[labels, None])


def assert_same(actual, expected):
    """Compare models attribute by attribute, with their types."""
    assert type(actual) is type(expected)
    if dataclasses.is_dataclass(expected) or hasattr(expected, "to_dense"):
        assert vars(actual).keys() == vars(expected).keys()
        for name, value in vars(expected).items():
            assert_same(getattr(actual, name), value)
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray) and expected.dtype == object:
        assert_same(tuple(actual), tuple(expected))
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
