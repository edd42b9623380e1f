"""What stands above a tensor's text: titles and column names, or the mark of another format."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from nmode.io.text import MAX_HEADINGS, Text

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_WORD = re.compile(r"[^\d#]*[^\W\d_]")
_VALUE = re.compile("(value|val|count|weight|rating)s?", re.IGNORECASE)
_UNNAMED_COLUMN = re.compile(r'\ufeff?("")?[,;\t]')
# How a file begins, once decoded -> what it is, and the call that reads it.
_FORMATS: dict[str | tuple[str, ...], str] = {
    "MATLAB 5.0 MAT": "a MATLAB file; read it with scipy.io.loadmat(path)[name]",
    "MATLAB 7.3 MAT": "a MATLAB file in HDF5; read it with h5py.File(path)[name][...].T",
    "%%MatrixMarket": "a Matrix Market file; read it with scipy.io.mmread(path)",
    "\ufffdNUMPY": "an array of NumPy; read it with numpy.load(path)",
    (
        "\ufffdHDF",
        "CDF\1",
        "CDF\2",
        "CDF\5",
    ): "HDF5 or netCDF; read it with xarray.open_dataarray(path) or h5py",
    "PK\3\4": "a zip archive; read it with nmode.load, numpy.load or pandas.read_excel",
}
OTHER_TABLES = (
    "Read a matrix with pandas.read_csv(path, index_col=0), and give a fit a list or dict of "
    "such frames; give a table with labels to nmode.from_table"
)


def skip_headings(text: Text, keywords: Sequence[str], remarks: Sequence[str]) -> None:
    """Move on to the first line of the tensor."""
    start = text.written()
    for mark, advice in _FORMATS.items():
        if start.startswith(mark):
            raise text.error(f"this is {advice}")
    for _ in range(MAX_HEADINGS):
        if len(lines := text.peek(2)) < 2:
            return
        fields, below = lines
        first, *rest = (field.lower() for field in fields)
        if (first in keywords and set(rest) <= set(remarks)) or not _is_heading(fields, below):
            return
        if len(below) == 1 and below[0].isdigit() and get_close_matches(first, keywords, 1, 0.8):
            raise text.error(
                f"expected one of {', '.join(keywords)} alone; begin a title or a remark with #",
                text.position,
            )
        if len(below) == len(fields) + 1 and _UNNAMED_COLUMN.match(text.written()):
            raise text.error(
                "the first column has no name, so it labels the rows; leave it out, as "
                f"to_csv(index=False) does. {OTHER_TABLES}",
                text.position,
            )
        is_value = [bool(_VALUE.fullmatch(field)) for field in fields]
        if len(below) == len(fields) and any(is_value) and not is_value[-1] and below[0].isdigit():
            raise text.error(f"the values must be the last column. {OTHER_TABLES}", text.position)
        text.line("a heading")


def _is_heading(fields: list[str], below: list[str]) -> bool:
    """Whether a line is too unlike the one below it to be a mistyped entry."""
    if "".join(fields).replace(".", "").isdigit() or any("\0" in field for field in fields):
        return False
    numbers = sum(bool(_NUMBER.fullmatch(field)) for field in fields)
    words = sum(bool(_WORD.match(field) and not _NUMBER.fullmatch(field)) for field in fields)
    if not words:
        return not any(character.isalnum() for field in fields for character in field)  # a rule
    first, last, is_entry_below = (_NUMBER.fullmatch(f) for f in (fields[0], fields[-1], below[-1]))
    if is_entry_below and len(fields) == len(below):
        return words > numbers and not (first or last)
    return words > numbers or (words == numbers and not first)
