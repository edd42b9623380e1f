"""A text file of numbers, read block by block, whose errors name their line.

A position counts the characters of the cleaned text. Lines are counted only for an error, by
reading the file again, so a sound file is passed over once and is never held whole.
"""

import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from nmode.io.parsers import Rows, block_size, parse

_LINE = re.compile(r"\S.*")
_WHOLE = re.compile(r"(.*)\n")
_COMMENTS = {
    # A spreadsheet's error is no comment: its row would be lost.
    "#": r"#(?!N/A\b|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!).*",
    "/": r"//.*",
    # Nor is a Matrix Market banner: the sizes below it would pass for an entry.
    "%": r"%(?<!\S%)(?!%MatrixMarket).*",
}
# The first separator of a line of numbers.
_SEPARATOR = re.compile(
    r"^(?=[-+.\deE ,;]*$)[ ,;]*+[-+.\deE]++(?: *+(,)[ ,]*+|[ ;]++)[-+.\d]", re.M
)
# So many lines that begin with a digit show what a comma is.
_HEAD = 6
# The most titles and rows of column names above a tensor.
MAX_HEADINGS = 100


class Text:
    """The text of a file without its comments, with blanks between its numbers.

    Attributes:
        position: Where the part that has not been read begins.
        is_open: Whether the last line that was read has no line end.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        self._blocks = _blocks(path)
        self._ahead = ""  # whole lines from `position` on
        self._peeked: list[tuple[str, str]] = []  # the first blocks, as written and cleaned
        self.is_open = False

    def close(self) -> None:
        """Close the file."""
        self._blocks.close()

    def peek(self, count: int) -> list[list[str]]:
        """The fields of the next `count` lines that are not blank, or of as many as there are."""
        while True:
            self._take(len(self._ahead) - len(self._ahead.lstrip()))
            lines = list(islice(_LINE.finditer(self._ahead), count))
            if len(lines) == count or not self._read_on(keep=True):
                return [line.group().split() for line in lines]

    def written(self) -> str:
        """The next line that is not blank, as it is written. No entries may have been read."""
        return next(_lines_from(self._peeked, self.position))[1] if self.peek(1) else ""

    def line(self, what: str) -> tuple[list[str], int]:
        """Read the next line that is not blank; return its fields and its position."""
        if not self.peek(1):
            raise self.error(f"the file ends before {what}; it is empty or cut short")
        position = self.position
        return self._take(self._ahead.index("\n") + 1).split(), position

    def integers(self, count: int, what: str, limit: int = 2**63 - 1) -> list[int]:
        """Read a line of `count` whole numbers."""
        fields, position = self.line(what)
        if len(fields) != count or not all(re.fullmatch(r"[0-9]+", field) for field in fields):
            raise self.error(f"expected {what}: {count} whole number{'s' * (count > 1)}", position)
        if any(len(field) > 20 or int(field) > limit for field in fields):
            raise self.error(f"{what} must not be above the limit of {limit}", position)
        return [int(field) for field in fields]

    def entries(self, ndim: int, until: re.Pattern[str] | None = None) -> Rows:
        """Read lines of `ndim` indices and a value, up to a match of `until` or to the end.

        With no indices, a line may hold many values.
        """
        parts = [Rows(np.empty((ndim, 0), np.int64), np.empty(0))]
        match = None
        while not match and (self._ahead or self._read_on()):
            position, match = self.position, until and until.search(self._ahead)
            block = self._take(match.start() if match else len(self._ahead))
            if not _LINE.search(block):
                continue
            if not (rows := parse(block, ndim)):
                expected = f"{ndim} whole-number indices and a value" if ndim else "only numbers"
                raise self.error(f"expected {expected}", position + _first_bad_line(block, ndim))
            parts.append(rows)
        return Rows(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def error(self, problem: str, position: int | None = None, row: int = 0) -> ValueError:
        """An error about the file, or about a line: the `row`-th non-blank one from `position`."""
        if position is None or not self.path.is_file():  # a pipe cannot be read again
            return ValueError(f"{self.path}: {problem}")
        number, written, cleaned = next(
            islice(_lines_from(_blocks(self.path), position), row, None)
        )
        if "\0" in cleaned or "\ufffd" in cleaned:
            problem = "this is not UTF-8 text; save it as UTF-8 or, if it is gzipped, name it .gz"
        elif re.search(r'\d,\d|"', cleaned):
            problem = f"write numbers with a decimal point and no thousands separator; {problem}"
        return ValueError(f"{self.path}, line {number} ({written[:80]!r}): {problem}")

    def _read_on(self, keep: bool = False) -> bool:
        written, block = next(self._blocks, ("", ""))
        if keep:
            self._peeked.append((written, block))
        self.is_open = not written.endswith("\n") if written else self.is_open
        self._ahead += block
        return bool(block)

    def _take(self, length: int) -> str:
        taken, self._ahead = self._ahead[:length], self._ahead[length:]
        self.position += length
        return taken


def is_gzipped(path: Path) -> bool:
    """Whether a file of this name is compressed."""
    return path.suffix.lower() == ".gz"


def _blocks(path: Path) -> Generator[tuple[str, str], None, None]:
    """Yield runs of whole lines, as they are written and cleaned. Every line keeps its number."""
    opener, size = gzip.open if is_gzipped(path) else open, block_size()
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            head = "".join(_head(file))
            blanks = _blanks(head)
            start = io.StringIO(head)
            while written := _block(start, file, size):
                yield written, _cleaned(written, blanks)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: this is not a whole gzip file ({error})") from error


def _block(start: IO[str], rest: IO[str], size: int) -> str:
    """The next `size` characters of a file whose `start` was read ahead, and their line's rest."""
    text = start.read(size) + start.readline()
    return text if len(text) >= size else text + rest.read(size) + rest.readline()


def _head(file: Iterable[str]) -> Iterator[str]:
    numbers = words = 0
    for line in file:
        yield line
        first = line.lstrip(' \t,;"\ufeff')[:1]
        numbers, words = numbers + first.isdigit(), words + first.isalpha()
        if numbers == _HEAD or words > MAX_HEADINGS + 1:
            return


def _blanks(head: str) -> str:
    """The separators. A comma is one only if it comes first: "1 2 3,5" has a decimal comma."""
    if stated := re.match(r'"?sep=([^\w\s.+-])', head):  # as Excel says it
        return f"{stated[1]};"
    first = _SEPARATOR.search(_cleaned(head, ""))
    return ";" if first and not first[1] else ",;"


def _cleaned(text: str, blanks: str) -> str:
    """Whole lines without comments or the quotes around fields, and with blanks between these."""
    text = text if text.endswith("\n") else text + "\n"
    for mark, comment in _COMMENTS.items():
        if mark in text:
            text = re.sub(comment, "", text)
    text = re.sub(r'"([^",;\n]*)"', r" \1 ", text) if '"' in text else text
    for blank in f"{blanks}\t\xa0\ufeff":  # joined files have byte-order marks inside
        text = text.replace(blank, " ")
    return text


def _lines_from(blocks: Iterable[tuple[str, str]], position: int) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the text and the cleaned text of non-blank lines from `position` on."""
    number = end = 0
    for written, cleaned in blocks:
        for as_written, line in zip(
            _WHOLE.finditer(written + "\n"), _WHOLE.finditer(cleaned), strict=False
        ):
            number, end = number + 1, end + len(line[0])
            if end > position and line[1].strip():
                yield number, as_written[1], line[1]


def _first_bad_line(block: str, ndim: int) -> int:
    """Bisect: the parsers say whether text is right, but do not count its blank lines."""
    lines = [line.span() for line in _LINE.finditer(block)]
    while len(lines) > 1:
        half = len(lines) // 2
        is_good = parse(block[lines[0][0] : lines[half - 1][1]], ndim)
        lines = lines[half:] if is_good else lines[:half]
    return lines[0][0]
