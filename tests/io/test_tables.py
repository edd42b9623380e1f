import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmode

pytest.importorskip("narwhals")
pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
nan = np.nan
RAIN = {"site": ["b", "a", "a"], "day": [10, 10, 9], "mm": [3, 0, 7]}
TWICE = {"site": ["b", "a", "b"], "day": [1, 1, 1], "mm": np.array([200, 5, 100], np.uint8)}


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pl.LazyFrame], ids=["pd", "pl", "lazy"])
def frame(request):
    return request.param


def rain(table, **options):
    return nmode.from_table(table, ["site", "day"], "mm", **options)


def test_absent_measurements_are_unobserved_and_zeros_are_not(frame):
    x = rain(frame(RAIN))
    assert x.mode_names == ("site", "day")
    assert [part.tolist() for part in x.mode_labels] == [["a", "b"], [9, 10]]
    np.testing.assert_array_equal(x.to_dense(), [[7, 0], [nan, 3]])
    np.testing.assert_array_equal(rain(frame(RAIN), fill_value=0).to_dense(), [[7, 0], [0, 3]])


def test_repeated_measurements(frame):
    with pytest.raises(ValueError, match=r"site=b, day=1.*repeated='mean'"):
        rain(frame(TWICE))
    assert rain(frame(TWICE), repeated="mean").to_dense().tolist() == [[5], [150]]
    assert rain(frame(TWICE), repeated="sum", fill_value=0).to_dense().tolist() == [[5], [300]]


def test_a_relation_is_boolean_or_counted(frame):
    table = frame({"who": ["a", "b", "a"], "what": ["x", "y", "x"]})
    x = nmode.from_table(table, ["who", "what"])
    np.testing.assert_array_equal(x.to_dense(), np.eye(2, dtype=bool), strict=True)
    counts = nmode.from_table(table, ["who", "what"], repeated="sum")
    assert counts.to_dense().tolist() == [[2, 0], [0, 1]]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(-2, 2), st.integers(0, 9)), min_size=1)
)
def test_means_agree_with_a_pivot_table(frame, rows):
    columns = dict(zip(RAIN, map(list, zip(*rows, strict=True)), strict=True))
    expected = pd.DataFrame(columns).pivot_table("mm", "site", "day")
    np.testing.assert_allclose(rain(frame(columns), repeated="mean").to_dense(), expected)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({**RAIN, "mm": [None, 0, 7]}),
        pd.DataFrame({**RAIN, "mm": [None, 0, 7]}, index=[5, 5, 2]).convert_dtypes(),
        pd.DataFrame({**RAIN, "mm": [None, Decimal(0), 7]}),
        pl.DataFrame({**RAIN, "mm": [None, 0, 7]}),
        pl.DataFrame({**RAIN, "mm": [nan, 0.0, 7.0]}),
        pl.DataFrame({**RAIN, "mm": [None, Decimal(0), Decimal(7)]}),
    ],
)
def test_a_null_value_is_unobserved_and_keeps_its_labels(table):
    np.testing.assert_array_equal(rain(table).to_dense(), [[7, 0], [nan, nan]])
    with pytest.raises(ValueError, match="'mm' is null in row 0"):
        rain(table, fill_value=0)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_precision_is_kept(dtype):
    table = pd.DataFrame({**TWICE, "mm": np.ones(3, dtype)})
    assert rain(table, repeated="mean").dtype == dtype


PARIS = [dt.datetime(2024, month, 1, tzinfo=ZoneInfo("Europe/Paris")) for month in (1, 7)]


@pytest.mark.parametrize(
    "labels",
    [
        [0.5, 1.5],
        [False, True],
        ["007", "1e3"],
        [2**60, 2**60 + 1],
        [dt.date(2023, 12, 31), dt.date(2024, 1, 1)],
        [dt.datetime(2024, 1, 1, 9), dt.datetime(2024, 1, 1, 10)],
        [dt.timedelta(seconds=1), dt.timedelta(days=1)],
        [dt.time(9), dt.time(10)],
        [Decimal("0.5"), Decimal("10.5")],
        PARIS,
    ],
    ids=str,
)
def test_labels_are_sorted_and_keep_their_type(frame, labels):
    table = frame({"k": [labels[1], labels[0]], "v": [1, 0]})
    x = nmode.from_table(table, ["k"], "v")
    assert (x.mode_labels[0].tolist(), x.to_dense().tolist()) == (labels, [0, 1])
    backwards = nmode.from_table(table, ["k"], "v", labels={"k": labels[::-1]})
    assert backwards.to_dense().tolist() == [1, 0]
    model = nmode.CPTensor(None, [[1.0, 2.0], [1.0]], mode_labels=[x.mode_labels[0], None])
    assert nmode.factor_table(model, 0).index.tolist() == pd.Index(x.mode_labels[0]).tolist()
    assert nmode.factor_table(model, 0, library="polars")["mode 0"].to_list() == labels


DOSES = ["low", "unused", "high"]


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (pd.Series(pd.Categorical(["high", "low"], DOSES)), ["low", "high"]),
        (pd.Series(pd.Categorical([1, 2], [2, 1], ordered=True)), [2, 1]),
        (pl.Series(["high", "low"], dtype=pl.Enum(DOSES)), ["low", "high"]),
        (pl.Series(["b", "a"], dtype=pl.Categorical), ["a", "b"]),
        (pd.Series(pd.cut([7, 2], [0, 5, 10])), [pd.Interval(0, 5), pd.Interval(5, 10)]),
        (pd.Series([("b", 1), ("a", 2)]), [("a", 2), ("b", 1)]),
        (
            pd.Series(pd.PeriodIndex(["2024", "2023"], freq="Y")),
            [pd.Period(y) for y in ("2023", "2024")],
        ),
        (pl.Series([2, 1]).cast(pl.Datetime("ns")), [1, 2]),
        (pd.Series(np.array([2, 1], "M8[ns]")), [1, 2]),
    ],
)
def test_categories_and_other_types_keep_their_order(column, labels):
    frame = pd.DataFrame if isinstance(column, pd.Series) else pl.DataFrame
    x = nmode.from_table(frame({"k": column, "v": [1, 0]}), ["k"], "v")
    assert (x.mode_labels[0].tolist(), x.to_dense().tolist()) == (labels, [0, 1])


def test_mixed_labels_and_numbered_columns():
    x = nmode.from_table(pd.DataFrame([["1", 5], [1, 6], ["a", 7]]), [0], 1)
    assert (x.mode_labels[0].tolist(), x.to_dense().tolist()) == ([1, "1", "a"], [6, 5, 7])
    x = nmode.from_table(pd.DataFrame([["a"], [dt.date.min], [1]]), [0])
    assert x.mode_labels[0].tolist() == ["a", dt.date.min, 1]


def test_two_modes_can_share_their_labels(frame):
    table, people = frame({"from": ["a", "b"], "to": ["b", "c"]}), ["c", "b", "a"]
    x = nmode.from_table(table, ["from", "to"], labels={"from": people, "to": people})
    assert x.to_dense().tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"site": ["a", None, "b"]}, {}, "'site' has no label in row 1"),
        ({"day": [1.0, 2.0, nan]}, {}, "'day' has no label in row 2"),
        ({"mm": ["1", "n.d.", "3"]}, {}, "got 'n.d.' in row 1"),
        ({"mm": ["1", "2", "3"]}, {}, "must hold numbers"),
        ({"site": [], "day": [], "mm": []}, {}, "no rows"),
        ({}, {"modes": ["site", "Day"]}, "no column 'Day'"),
        ({}, {"modes": "site"}, "modes must be a list"),
        ({}, {"value": "day"}, "distinct columns"),
        ({}, {"repeated": "last"}, "repeated must be"),
        ({}, {"fill_value": 1}, "fill_value must be"),
        ({}, {"labels": {"site": ["a"]}}, "has the label 'b'"),
        ({}, {"labels": {"site": ["a", "b", "a"]}}, "repeated"),
        ({}, {"labels": {"mm": [1]}}, "keys of labels"),
    ],
)
def test_bad_tables(frame, columns, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nmode.from_table(
            frame(RAIN | columns), **{"modes": ["site", "day"], "value": "mm"} | options
        )


def test_a_long_table(frame, rng):
    x = rng.random((150, 100))
    site, day = np.unravel_index(rng.permutation(x.size), x.shape)
    table = frame({"site": site / 2, "day": day - 50, "mm": x[site, day]})
    np.testing.assert_array_equal(rain(table).to_dense(), x)


def test_a_path_is_no_table():
    with pytest.raises(TypeError, match="read_csv"):
        rain("rain.csv")


def test_a_factor_as_a_table(on):
    factor = np.array([[1.0, 2.0], [3.0, 4.0]])
    labels = {"mode_names": ["day", "site"], "mode_labels": [None, ["b", 1]]}
    model = nmode.CPTensor(None, [on(np.ones((3, 2))), on(factor)], **labels)
    table = nmode.factor_table(model, "site")
    assert table.index.name == "site"
    assert table.to_dict() == {"component 0": {"b": 1, 1: 3}, "component 1": {"b": 2, 1: 4}}
    table.iloc[0, 0] = 9
    assert nmode.factor_table(model, -1, library="polars").rows() == [("b", 1, 2), ("1", 3, 4)]


def test_batch_axes_label_the_rows_too(rng):
    factors = [rng.random((2, 3, 1)), rng.random((2, 4, 1))]
    labels = {"mode_names": ["run", "a", "b"], "mode_labels": [["p", "q"], None, None]}
    table = nmode.factor_table(nmode.CPTensor(None, factors, **labels), 1)
    assert table.index.names == ["run", "b"]
    assert table.loc[("q", 2), "component 0"] == factors[1][1, 2, 0]


def test_a_factor_that_is_not_there():
    model = nmode.TuckerTensor(np.ones((2, 1)), [None, np.ones((3, 1))], mode_names=["a", "b"])
    for mode, message in [("a", "left whole"), ("c", r"\['a', 'b'\]"), (2, "out of range")]:
        with pytest.raises(ValueError, match=message):
            nmode.factor_table(model, mode)
