import gzip
import io

import numpy as np
import pytest
import scipy.io

import nmode
from nmode.io import parsers, text

SPARSE = np.zeros((2, 3, 2))
SPARSE[0, 0, 0], SPARSE[1, 2, 0], SPARSE[1, 1, 1] = 1.5, -2.0, 3e-20
ENTRIES = "1 1 1 1.5\n2 3 1 -2\n2 2 2 3e-20\n"
CLEAN = {
    "frostt": (ENTRIES, SPARSE),
    "frostt with a shape": ("3\n2 3 2\n" + ENTRIES, SPARSE),
    "frostt with a count": ("3 3\n2 3 2\n" + ENTRIES, SPARSE),
    "sptensor": ("sptensor\n3\n2 3 2\n3\n" + ENTRIES, SPARSE),
    "tensor": ("tensor\n2\n2 3\n1\n2\n3 4\n5\n6.5\n", [[1, 3, 5], [2, 4, 6.5]]),
    "matrix": ("matrix\n2\n2 3\n1 2 3\n4 5 6.5\n", [[1, 2, 3], [4, 5, 6.5]]),
    "ktensor": (
        "ktensor\n2\n2 1\n2\n2 0.5\nmatrix\n2\n2 2\n1 2\n3 4\nfacmatrix\n2\n1 2\n1 10\n",
        [[12], [26]],
    ),
}
AS_SAVED = {
    "clean": lambda s: s,
    "BOM": lambda s: "\ufeff" + s,
    "BOMs of joined files": lambda s: s.replace("\n", "\n\ufeff"),
    "CRLF": lambda s: s.replace("\n", "\r\n"),
    "CR": lambda s: s.replace("\n", "\r"),
    "tabs": lambda s: s.replace(" ", "\t"),
    "padded tabs": lambda s: s.replace(" ", "\t").replace("\n", "\t\n"),
    "commas": lambda s: s.replace(" ", ", "),
    "padded cells": lambda s: s.replace(" ", ",").replace("\n", ",,\n,,,\n"),
    "semicolons": lambda s: s.replace(" ", ";"),
    "quotes": lambda s: '"' + s.replace(" ", '","').replace("\n", '"\n"')[:-1],
    "aligned": lambda s: "  " + s.replace(" ", "   ").replace("\n", " \n  "),
    "upper case": str.upper,
    "comments": lambda s: "# a, b 1 2\n% c\n// matrix\n" + s.replace("\n", " # é\n"),
    "a title": lambda s: "Tensor of 2024\n\n2nd run, by A. Lee\n-----\n" + s,
    "column names": lambda s: "i,j,mode 3,value\n" + s.replace(" ", ","),
    "quoted names": lambda s: '"Table 1";;\n"i";"j";"k";"x"\n' + s.replace(" ", ";"),
    "Excel's sep=": lambda s: "\ufeffsep=;\r\n" + s.replace(" ", ";"),
    "a stated bar": lambda s: "sep=|\n" + s.replace(" ", "|"),
    "blank lines": lambda s: "\n" + s.replace("\n", "\n \n\n"),
    "no last newline": str.rstrip,
}


@pytest.fixture
def read(tmp_path):
    def read(contents, name="x.tns", **options):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return nmode.read_tensor(path, **options)

    return read


@pytest.fixture(params=["numpy", "polars", "small blocks"])
def parser(request, monkeypatch):
    if request.param == "polars":
        pytest.importorskip("polars")
        monkeypatch.setattr(parsers, "_POLARS_FROM", 0)
    if request.param == "small blocks":
        monkeypatch.setattr(text, "block_size", lambda: 3)


def dense(x):
    return x if isinstance(x, np.ndarray) else x.to_dense()


@pytest.mark.parametrize("change", AS_SAVED)
def test_a_file_as_users_save_it_reads_like_a_clean_one(read, parser, change):
    for contents, expected in CLEAN.values():
        np.testing.assert_array_equal(dense(read(AS_SAVED[change](contents))), expected)


def test_gzip_and_a_comment_in_another_encoding(read):
    packed = gzip.compress(("# café\n" + ENTRIES).encode("latin-1"))
    np.testing.assert_array_equal(read(packed, "x.tns.GZ").to_dense(), SPARSE)


def test_indices_as_savetxt_writes_them(read, parser):
    file = io.StringIO()
    np.savetxt(file, np.loadtxt(io.StringIO(ENTRIES)))
    np.testing.assert_array_equal(read(file.getvalue()).to_dense(), SPARSE)


def test_indices_past_the_digits_of_a_float(read, parser):
    x = read(f"{2**62 + 1} 1 1.0\n")
    assert (x.shape, x.coords.tolist()) == ((2**62 + 1, 1), [[2**62], [0]])


def test_a_last_zero_is_kept_unless_it_only_gives_the_shape(read):
    assert read("1 2 1\n2 1 1\n2 2 0\n").nnz == 3
    assert read("1 1 1\n2 2 0\n").nnz == 1


def test_repeated_entries_add_up(read):
    assert read("1 1 2\n1 1 3\n").to_dense().tolist() == [[5]]


@pytest.mark.parametrize(
    "bad",
    [
        *("1 1 x", "1 1", "1 1 1 1", "1.5 1 1", "1 1 1.5x", "1 1 5%", "-1 1 1", "nan 1 1"),
        *("1 1 1,5", "1 1 #N/A", "1 1 1_0", f"{2**63} 1 1", "1 1 1\0", "1  1"),
    ],
)
@pytest.mark.parametrize("row", [0, 3, 6])
def test_a_bad_line_is_named_by_its_number(read, parser, bad, row):
    lines = ["2 2 1.0"] * 7
    lines[row] = bad
    with pytest.raises(ValueError, match=rf"x\.tns, line {row + 3} "):
        read("# title\n\n" + "\n".join(lines))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "empty"),
        ("# only this\n", "empty"),
        ("count,i,j\n3,1,1\n4,2,1\n", "line 1 .*last column"),
        ("Only a title\n", "line 1 .*title"),
        ("tensr\n2\n2 3\n1 2 3\n2 2 1\n", "line 1 .*expected one of tensor"),
        ("matrix of mine\n2\n2 3\n1 2 3\n2 2 1\n", "line 1 .*alone"),
        (",i,j,value\n0,0,0,1.5\n1,1,0,2.5\n", "line 1 .*first column has no name"),
        ("nm,a,b\n400,0.5,1.5\n410,0.7,1.2\n", r"line 2 .*pandas\.read_csv"),
        (",250,260\n400,0.5,1.5\n410,0.7,1.2\n", r"pandas\.read_csv"),
        ("site,tree,n\neast,oak,3\nwest,elm,4\n", "from_table"),
        ("1 1 1,5\n2 2 2,5\n", "line 1 .*decimal point"),
        ("1,1,1\n2,2,#DIV/0!\n", "line 2 .'2,2,#DIV/0!'."),
        ("1,1,1\n#REF!,2,2\n", "line 2 "),
        ("1,1,#N/A\n2,2,#N/A\n", "line 1 "),
        ("1;1;1,5\n2;2;2,5\n", "line 1 .*decimal point"),
        ('1,1,"1,5"\n2,2,"2,5"\n', "line 1 .*decimal point"),
        ("tensor\n2\n1 2\n1,5\n2,5\n", "line 4 .*decimal point"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 1\n", "mmread"),
        (ENTRIES.encode("utf-16"), "not UTF-8"),
        (gzip.compress(ENTRIES.encode(), mtime=0), r"name it \.gz"),
        ("tensor\n3\n2 2\n", "line 3 .*sizes of the modes: 3"),
        ("tensor\n2\n2 2\n1\n2\n3\n", "expected 4 values .*found 3"),
        ("tensor\n1\n2\n1 2 3\n", "expected 2 values .*found 3"),
        ("tensor\n1\n2\n1\n\nx\n", "line 6 "),
        ("sptensor\n3\n2 3 2\n4\n" + ENTRIES, "expected 4 entries, found 3"),
        ("sptensor\n3\n2 2 2\n3\n" + ENTRIES, "line 6 .*index 3 is out of range"),
        ("sptensor\n2\n2 2\n2\n2 2 1\n0 1 1\n", "line 6 .*index 0 is out of range"),
        ("sptensor\n2\n2 2\n", "ends before the number of entries"),
        ("ktensor\n2\n2 1\n1\n1\nmatrix\n2\n3 1\n1\n2\n3\n", "line 6 .*must be 2 x 1"),
        ("ktensor\n2\n1 1\n1\n1\nmatrix\n2\n1 1\n1\n", "ends before the factor of mode 1"),
        ("tensor\n3\n100000 100000 100000\n1\n", "limit"),
        ("tensor\n3\n1000 1000 10000\n1\n", "found 1"),
        ("tensor\n0\n1\n", "line 2 "),
        (f"tensor\n{10**12}\n1\n", "limit of 64"),
        (f"sptensor\n1\n{2**63}\n0\n", "limit"),
        (f"sptensor\n1\n{'9' * 5000}\n0\n", "limit"),
        (f"sptensor\n1\n1\n{10**15}\n1 1\n", "found 1"),
        ("1 " * 100, "limit of 64"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(read, contents, message):
    with pytest.raises(ValueError, match=message):
        read(contents)


@pytest.mark.parametrize("separator", [",", ";", "\t", ", ", "\t\t"])
@pytest.mark.parametrize("cell", ["{}", '"{}"'])
@pytest.mark.parametrize("index", ["%d", "%.1f", "%.18e"])
def test_an_empty_column_of_values_does_not_lower_the_order(read, separator, cell, index):
    rows = [[index % n for n in row] + [""] for row in [(1, 1, 2), (2, 2, 12)]]
    lines = [separator.join(map(cell.format, row)) for row in rows]
    with pytest.raises(ValueError, match=r"line 2 .*last cell is empty"):
        read("\r\n".join(["# i, j, k, value", *lines]))


@pytest.mark.parametrize("line", ["1 2 3\t", "1\t2\t3 ", "1\t2\t3\t# a, b,", "1\t2\t3.0\t"])
def test_blanks_after_a_value_are_no_empty_cell(read, line):
    assert read(line + "\n").to_dense().tolist() == [[0, 3]]


@pytest.mark.parametrize(
    "bad",
    ["l 1 1 1.5", "l1 1 1.5", "l l 1 1.5", "1 NA NA NA", "NA NA NA 1", "1x1x1x1.5", "1 1 1 1.5 kg"],
)
@pytest.mark.parametrize("above", ["", "i j k value\n"])
def test_a_mistyped_first_entry_is_no_title(read, bad, above):
    with pytest.raises(ValueError, match=f"line {1 + bool(above)} "):
        read(f"{above}{bad}\n{ENTRIES}")


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        (lambda file: scipy.io.savemat(file, {"X": SPARSE}), r"scipy\.io\.loadmat"),
        (lambda file: np.save(file, SPARSE), r"numpy\.load"),
        (lambda file: np.savez(file, SPARSE), r"nmode\.load, numpy\.load"),
        (lambda file: pytest.importorskip("h5py").File(file, "w").close(), "HDF5"),
    ],
)
def test_a_file_of_another_format_names_its_reader(read, write, advice):
    write(file := io.BytesIO())
    with pytest.raises(ValueError, match=advice):
        read(file.getvalue())


@pytest.mark.parametrize("lines", [3, 100])
def test_what_a_comma_is_does_not_depend_on_blocks(read, parser, lines):
    values = read(f"tensor\n1\n{lines + 2}\n" + "1\n" * lines + "2,3\n")
    assert values.tolist() == [1] * lines + [2, 3]
    with pytest.raises(ValueError, match=f"line {lines + 4} .*decimal point"):
        read(f"tensor\n2\n{lines + 1} 1\n" + "1\n" * lines + "2,3\n")


def test_a_damaged_gzip_file(read):
    for contents in (gzip.compress(ENTRIES.encode())[:-9], ENTRIES):
        with pytest.raises(ValueError, match="not a whole gzip file"):
            read(contents, "x.gz")


def test_the_first_index_is_taken_from_what_the_file_shows(read):
    assert read("0 1 5\n1 0 6\n").to_dense().tolist() == [[0, 5], [6, 0]]
    assert read("sptensor\n2\n2 2\n1\n0 1 5\n").to_dense().tolist() == [[0, 5], [0, 0]]
    assert read("sptensor\n2\n2 2\n1\n1 2 5\n").to_dense().tolist() == [[0, 5], [0, 0]]
    stated = "sptensor indices-start-at-zero\n2\n2 2\n1\n1 1 5\n"
    assert read(stated).to_dense().tolist() == [[0, 0], [0, 5]]


def test_an_ambiguous_first_index_says_what_to_pass(read):
    contents = "1 1 5\n2 0 6\n"
    with pytest.raises(ValueError, match=r"line 2 .*index_base=0 .*index_base=\(1, 0\)"):
        read(contents)
    assert read(contents, index_base=(1, 0)).to_dense().tolist() == [[0, 5], [6, 0]]
    assert read(contents, index_base=0).to_dense().tolist() == [[0, 0], [0, 5], [6, 0]]


@pytest.mark.filterwarnings("error")
def test_indices_that_show_no_base_count_from_one_as_the_format_defines(read):
    contents = "sptensor\n2\n2 2\n1\n1 1 5\n"
    assert read(contents).to_dense().tolist() == [[5, 0], [0, 0]]
    assert read(contents, index_base=0).to_dense().tolist() == [[0, 0], [0, 5]]


# MATLAB ends the lines of a header with a blank and pyttb does not, but that proves nothing:
# pyttb's own sample has the blanks and is listed by rows, and editors remove them.
@pytest.mark.parametrize("header", ["matrix\n2\n2 2\n", "matrix\n2 \n2 2 \n"])
def test_a_matrix_with_one_number_a_line_says_what_to_pass(read, header):
    contents = header + "1\n2\n3\n4\n"
    with pytest.raises(ValueError, match=r"order='C' if pyttb .* order='F' if MATLAB"):
        read(contents)
    assert read(contents, order="C").tolist() == [[1, 2], [3, 4]]
    assert read(contents, order="F").tolist() == [[1, 3], [2, 4]]


def test_a_matrix_with_only_one_reading_needs_no_order(read):
    assert read("matrix\n2\n2 2\n1\n2\n2\n4\n").tolist() == [[1, 2], [2, 4]]
    assert read("matrix\n2\n1 2\n1\n2\n").tolist() == [[1, 2]]
    # Only pyttb calls an array of another order a matrix.
    assert read("matrix\n3\n1 2 2\n1\n2\n3\n4\n").tolist() == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize("options", [{"index_base": 2}, {"index_base": (0, 1)}, {"order": "K"}])
def test_bad_options(read, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        read(ENTRIES, **options)


@pytest.mark.parametrize(
    ("name", "base"),
    [
        *((f"pyttb/{name}.tns", 1) for name in ("tensor", "sptensor", "ktensor", "matrix")),
        ("pyttb/sptensor_0_based.tns", 0),
        ("genten/C_sptensor.txt", 0),
    ],
)
def test_files_of_other_tools_read_as_in_pyttb(data_dir, name, base):
    path = data_dir / "formats" / name
    expected = pytest.importorskip("pyttb").import_data(str(path), base)
    expected = expected if isinstance(expected, np.ndarray) else expected.full().data
    np.testing.assert_allclose(dense(nmode.read_tensor(path, order="C")), expected, rtol=1e-15)


def test_files_of_genten(data_dir):
    amino = np.load(data_dir / "dense/amino.npz")["X"]
    for name in ("aminoacid_data.txt.gz", "aminoacid_data_dense.txt.gz"):
        x = nmode.read_tensor(data_dir / "formats/genten" / name)
        np.testing.assert_allclose(dense(x), amino, atol=1e-10)
    model = nmode.read_tensor(data_dir / "formats/genten/E_ktensor.txt")
    assert (model.shape, model.weights.tolist()) == ((2, 3, 3), [1, 2])
    assert model.factors[1].tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("formats/splatt/small.tns", (2, 3, 2)),
        ("formats/splatt/small4.tns", (2, 2, 3, 3)),
        ("formats/splatt/med.tns.gz", (2425, 10816, 29567)),
        ("formats/splatt/med4.tns.gz", (60114, 83826, 23034, 1132)),
        ("sparse/enron_daily.tns.gz", (184, 184, 1317)),
        ("sparse/uber_5way.tns.gz", (27, 24, 7, 100, 100)),
    ],
)
def test_frostt_files(data_dir, name, shape):
    x, table = nmode.read_tensor(data_dir / name), np.loadtxt(data_dir / name)
    assert (x.shape, x.nnz) == (shape, len(table))
    np.testing.assert_array_equal(x.entries(table[:, :-1].T.astype(int) - 1), table[:, -1])


def test_the_file_of_splatt_with_zeros_in_one_mode(data_dir):
    path = data_dir / "formats/splatt/small4_zeroidx.tns"
    with pytest.raises(ValueError, match=r"index_base=\(1, 1, 1, 0\)"):
        nmode.read_tensor(path)
    np.testing.assert_array_equal(
        nmode.read_tensor(path, index_base=(1, 1, 1, 0)).to_dense(),
        nmode.read_tensor(path.with_name("small4.tns")).to_dense(),
    )
