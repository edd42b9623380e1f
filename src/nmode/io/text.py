"""A text file of numbers, read piece by piece, whose errors name their line."""

import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nmode.io.parsers import Rows, parse

# Text is parsed this many characters at a time, which bounds the parser's own memory.
_BLOCK = 2**22
_LINE = re.compile(r"\S.*")
# A Matrix Market banner is no comment: the sizes below it would pass for an entry.
_COMMENTS = {"#": r"#.*", "/": r"//.*", "%": r"%(?<!\S%)(?!%MatrixMarket).*"}
_FIRST_SEPARATOR = re.compile(r"[\d.](?:[ \t]*([,;])[ \t,;]*|[ \t]+)[-+.\d]")


class Span(NamedTuple):
    """A stretch of a text."""

    start: int
    stop: int


class Text:
    """The text of a file without its comments, with blanks between its numbers.

    Attributes:
        position: Where the part that has not been read begins.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        self._original = _decoded(path)
        self._text = _cleaned(self._original)

    def error(self, problem: str, position: int | None = None) -> ValueError:
        """An error about the file, or about its line at `position`."""
        if position is None:
            return ValueError(f"{self.path}: {problem}")
        number = self._text.count("\n", 0, position) + 1
        line = next(islice(re.finditer("(?m)^.{0,80}", self._original), number - 1, None)).group()
        cleaned = self._text[position : position + 80].partition("\n")[0]
        if "\0" in line or "\ufffd" in line:
            problem = "this is not UTF-8 text; save it as UTF-8 or, if it is gzipped, name it .gz"
        elif re.search(r'\d,\d|"', cleaned):
            problem += "; write numbers with a decimal point and no thousands separator"
        return ValueError(f"{self.path}, line {number} ({line!r}): {problem}")

    def peek(self, count: int) -> list[list[str]]:
        """The fields of the next `count` lines that are not blank, or of as many as there are."""
        lines = islice(_LINE.finditer(self._text, self.position), count)
        return [line.group().split() for line in lines]

    def line(self, what: str) -> tuple[list[str], int]:
        """Read the next line that is not blank; return its fields and its position."""
        line = _LINE.search(self._text, self.position)
        if line is None:
            raise self.error(f"the file ends before {what}; it is empty or cut short")
        self.position = line.end()
        return line.group().split(), line.start()

    def integers(self, count: int, what: str, limit: int = 2**63 - 1) -> list[int]:
        """Read a line of `count` whole numbers."""
        fields, position = self.line(what)
        if len(fields) != count or not all(re.fullmatch(r"[0-9]+", field) for field in fields):
            raise self.error(f"expected {what}: {count} whole number{'s' * (count > 1)}", position)
        if any(len(field) > 20 or int(field) > limit for field in fields):
            raise self.error(f"{what} must not be above the limit of {limit}", position)
        return [int(field) for field in fields]

    def until(self, pattern: str | None = None) -> Span:
        """Read up to the next match of `pattern`, or to the end."""
        match = pattern and re.compile(pattern, re.IGNORECASE).search(self._text, self.position)
        span = Span(self.position, match.start() if match else len(self._text))
        self.position = span.stop
        return span

    def position_of(self, row: int, span: Span) -> int:
        """The position of a row that `entries` returned."""
        return next(islice(_LINE.finditer(self._text, *span), row, None)).start()

    def entries(self, span: Span, ndim: int) -> Rows:
        """Parse lines of `ndim` indices and a value. With no indices, a line may hold many."""
        parts = [Rows(np.empty((ndim, 0), np.int64), np.empty(0))]
        for block in self._blocks(span):
            rows = self._parse(block, ndim)
            if rows is None:
                expected = f"{ndim} whole-number indices and a value" if ndim else "only numbers"
                raise self.error(f"expected {expected}", self._first_bad_line(block, ndim))
            parts.append(rows)
        return Rows(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def _blocks(self, span: Span) -> Iterator[Span]:
        start = span.start
        while line := _LINE.search(self._text, start, span.stop):
            start = self._text.find("\n", line.start() + _BLOCK, span.stop) + 1 or span.stop
            yield Span(line.start(), start)

    def _parse(self, span: Span, ndim: int) -> Rows | None:
        text = self._text[span.start : span.stop]
        return parse(text if ndim else text.replace(" ", "\n"), ndim)

    def _first_bad_line(self, span: Span, ndim: int) -> int:
        """Bisect: the parsers say whether text is right, but do not count its blank lines."""
        lines = [line.span() for line in _LINE.finditer(self._text, *span)]
        while len(lines) > 1:
            half = len(lines) // 2
            good = self._parse(Span(lines[0][0], lines[half - 1][1]), ndim)
            lines = lines[half:] if good else lines[:half]
        return lines[0][0]


def is_gzipped(path: Path) -> bool:
    """Whether a file of this name is compressed."""
    return path.suffix.lower() == ".gz"


def _decoded(path: Path) -> str:
    opener = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            return str(file.read())
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: this is not a whole gzip file ({error})") from error


def _cleaned(text: str) -> str:
    """Drop comments and quotes, and turn separators into blanks. Every line keeps its number."""
    for mark, comment in _COMMENTS.items():
        if mark in text:
            text = re.sub(comment, "", text)
    if '"' in text:
        text = re.sub(r'"([^",;\n]*)"', r" \1 ", text)
    # A comma separates only if it is the first separator: in "1 2 3,5" it is a decimal comma.
    if "," in text and (not (first := _FIRST_SEPARATOR.search(text)) or first.group(1) == ","):
        text = text.replace(",", " ")
    for blank in ";\t\xa0\ufeff":  # files that were joined have byte-order marks inside
        text = text.replace(blank, " ")
    return text
