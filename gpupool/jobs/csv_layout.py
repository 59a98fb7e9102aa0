"""Finds a CSV or TSV file's separator and header, and splits its rows. A file with two readings is refused.

The separator is the one that makes a table of the first 100 lines. The header is the first line, or the line below
titles that cannot be rows of that table. A first line that looks like the lines below it may be a row, and the user
is asked. A row of plain words that never recur cannot be told from a header, and is taken for one.

Python's own reader splits the cells, as Arrow's cannot be made strict: it drops the quotation marks of
`"Hi" she said`, and after one that is never closed it takes all later rows for one cell.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import NamedTuple

NO_HEADER = 0  # in place of the header's line

Lines = Callable[[], Iterable[str]]  # reads a file from its start

_SEPARATORS = ",;\t|"
_SAMPLED_LINES = 100
_NO_NUMBER = ("na", "nan", "null", "none", "inf", "infinity")  # words that a column of numbers may have
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
# The mark of an address, a mail address, a file's name or a sentence. Cells with the same mark are of one kind.
_KIND = re.compile(r"^\w+(://)|\w(@)\w|\w(\.[a-z]\w{1,7})$|\s\S+([.!?])$", re.IGNORECASE)


@dataclass(frozen=True)
class CsvLayout:
    """How one CSV or TSV file is laid out."""

    separator: str
    start: int  # the table's first line, from 1
    is_quoted: bool = True  # if not, a quotation mark is a letter like any other


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]  # up to the last filled one
    width: int  # with the empty ones at its end


class _Table(NamedTuple):
    """One way to read a file's first lines."""

    separator: str
    titles: list[_Row]
    rows: list[_Row]  # from the header on
    misfits: int = 0  # rows that are not as wide as the header
    is_prose: bool = False  # a space follows every separator, as it follows punctuation

    @property
    def rank(self) -> tuple[bool, int, int]:
        """The lower, the likelier this reading is."""
        return self.misfits > 0, len(self.titles), self.misfits

    @property
    def has_lone_titles(self) -> bool:
        return bool(self.titles) and all(title.width == 1 for title in self.titles)


def find_layout(lines: Lines, name: str, separator: str | None, header: int | None, asks: bool = True) -> CsvLayout:
    """Finds a file's layout. `name` is "csv" or "tsv", and `separator` and `header` are None unless the user gave them.

    A file with two readings raises, unless `asks` is off. It then gets the reading that output folders of format 2 use.
    """
    sample = list(islice(lines(), (header or 0) + _SAMPLED_LINES))
    if sample and (named := re.fullmatch(r"sep=(.)\s*", sample[0], re.DOTALL)):  # Excel's way of naming it
        separator, sample[0] = separator or named[1], "\n"
    if header:
        sample[: header - 1] = ["\n"] * len(sample[: header - 1])
    own = separator or ("\t" if name == "tsv" else ",")
    candidates = own if separator or (name == "tsv" and "\t" in "".join(sample)) else _SEPARATORS
    tables = _tables(sample, candidates, header)
    if asks:  # `Home | BBC News` below `text` is one cell
        tables = [each for each in tables if each.separator == own or not (each.is_prose and each.has_lone_titles)]
    else:  # in format 2, a table had to begin in the first half of the sample
        tables = [each for each in tables if len(each.titles) <= max(len(each.rows), 3)]
    table, *others = tables or [_ragged(sample, own + candidates)]
    if not table.rows:
        return CsvLayout(own, header or 1)
    line = header or table.rows[0].first_line
    if asks and others and others[0].rank == table.rank:
        options = " or ".join(_option(name, header, each.separator) for each in (table, others[0]))
        raise ValueError(f"two separators fit its rows. Choose one with {options}")
    if header is None and (doubt := _doubt_about_header(table, own, asks)):
        as_one_column = f" For one column, use {_option(name, 1, ',' if table.separator != ',' else ';')}."
        raise ValueError(
            f"line {line} may be the header, but {doubt}. Use {_option(name, line, table.separator)} if it is, the "
            f"number of another line that is, or {name}:header=none.{as_one_column if table.has_lone_titles else ''}"
        )
    return CsvLayout(table.separator, line)


def separator_of_table(lines: Lines) -> str | None:
    """The separator by which most of a text file's first lines are a table, if there is one."""
    tables = _tables(list(islice(lines(), _SAMPLED_LINES)), _SEPARATORS, None)
    likely = (each for each in tables if not each.is_prose and len(each.rows) - each.misfits > max(len(each.titles), 1))
    return next((each.separator for each in likely), None)


def _option(name: str, header: int | None, separator: str) -> str:
    line = "" if header is None else f":header={header or 'none'}"
    return f"--format '{name}{line}:sep={separator}'".replace("\t", "tab")


def _rows(sample: list[str], separator: str) -> list[_Row]:
    """The rows that are not blank."""
    csv.field_size_limit(1 << 30)
    reader, rows, line = csv.reader(sample, delimiter=separator, skipinitialspace=True), [], 1
    for row in reader:
        if cells := trimmed(row):
            rows.append(_Row(line, reader.line_num, cells, len(row)))
        line = reader.line_num + 1
    return rows


def _tables(sample: list[str], separators: str, header: int | None) -> list[_Table]:
    """The readings of the sample that have several columns, and in which most rows fit. The likeliest comes first."""
    tables = []
    for separator in separators:
        rows = _rows(sample, separator)
        for place in range(len(rows) if header is None else min(len(rows), 1)):
            first, below = rows[place], rows[place + 1 :]
            width = first.width if header == NO_HEADER else len(first.cells)
            misfits = sum(not len(row.cells) <= width <= row.width for row in below)
            may_begin_here = header is not None or _can_be_header(first, below)
            if width > 1 and may_begin_here and 2 * misfits <= len(below) and (below or not place):
                text = "".join(sample[first.first_line - 1 :])
                is_prose = separator != "\t" and text.count(separator) == text.count(f"{separator} ")
                tables.append(_Table(separator, rows[:place], rows[place:], misfits, is_prose))
                break
    return sorted(tables, key=lambda table: (table.rank, -len(table.rows[0].cells)))


def _can_be_header(row: _Row, below: list[_Row]) -> bool:
    """Whether a row names every column. The first few may be unnamed, as pandas writes its index so."""
    names = [cell for cell in row.cells if cell]
    return row.cells[-len(names) :] == names and not (below and len(below[0].cells) > len(row.cells))


def _ragged(sample: list[str], separators: str) -> _Table:
    """Reads lines that make no table: as one column, unless a separator splits both the first line and another."""
    tables = [_Table(separator, [], _rows(sample, separator)) for separator in separators]
    split = (each for each in tables if sum(row.width > 1 for row in each.rows) > 1 and each.rows[0].width > 1)
    return next(split, tables[0])


def _doubt_about_header(table: _Table, own: str, asks: bool) -> str | None:
    """Why the table's first row may not be its header, as the end of a sentence."""
    names, below = table.rows[0].cells, table.rows[1:]
    if all(_NUMBER.fullmatch(name) for name in names if name):
        return "it has only numbers"
    if not asks:
        return None
    # A line of one cell is surely a title if the format's own separator splits the rows below it. It cannot be a row of
    # that table, and a valid file of one column would have quoted those rows.
    if table.titles and not (table.has_lone_titles and table.separator == own and not table.is_prose):
        return f"so may line {table.titles[0].first_line}"
    gaps = [second.first_line > first.last_line + 1 for first, second in pairwise(table.rows)]
    is_double_spaced = len(gaps) > 1 and all(gaps)
    is_comment = len(names) == 1 and names[0].startswith("#")
    if (gaps[:1] == [True] and not is_double_spaced) or is_comment:
        return "it may be a title"
    for column, name in enumerate(names):
        cells = [row.cells[column] if column < len(row.cells) else "" for row in below]
        forms = [_NUMBER.sub("0", cell) for cell in cells]
        is_like_most = _kind(name) and 2 * list(map(_kind, cells)).count(_kind(name)) > len(cells)
        if is_like_most or (name and _NUMBER.sub("0", name) in forms):
            return f"its {name!r:.40} looks like the values below it"
        if len(forms) > 2 and forms[0].isalpha() and forms[0].lower() not in _NO_NUMBER and set(forms[1:]) == {"0"}:
            return f"so may line {below[0].first_line}, which has a word above a column of numbers"
    return None


def _kind(cell: str) -> str:
    """The mark of a cell's kind, such as `.jpg` for `cat.jpg`. It is empty for plain words."""
    mark = _KIND.search(cell)
    return "".join(mark.groups("")).lower() if mark else ""


def with_quoting(lines: Lines, layout: CsvLayout, asks: bool) -> CsvLayout:
    """Turns quoting off for a TSV file that is valid only without it, as some programs never quote their cells."""
    is_valid = True
    try:
        # Two stray quotation marks would make one cell of the rows between them.
        if not sum("\n" in cell and "\t" in cell for _, row in read_csv_rows(lines, layout) for cell in row):
            return layout
    except csv.Error:
        is_valid = False
    plain = replace(layout, is_quoted=False)
    is_plain = len({len(row) for _, row in read_csv_rows(lines, plain) if row}) == 1
    if is_valid and (asks or not is_plain):
        raise ValueError(
            "a cell has tabs and line breaks, or a stray quotation mark joins several rows. Use --format "
            "tsv:quoted=yes for the first, as in a file from pandas or Excel, or else tsv:quoted=no"
        )
    return plain if is_plain else layout


def read_csv_rows(lines: Lines, layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
    """Each of the table's rows, with the number of its last line. A blank line has no cells."""
    csv.field_size_limit(1 << 30)
    skipped, line = layout.start - 1, ""
    reader = csv.reader(
        ((line := each) for each in islice(lines(), skipped, None)),
        delimiter=layout.separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE,
    )
    last = 0
    try:
        for row in reader:
            last = reader.line_num
            yield skipped + last, [] if len(row) == 1 and line.isspace() else row
    except csv.Error as error:
        advice = 'A cell that begins with " must be quoted whole, with each " inside it doubled'
        advice += ", as Spark does with the option escape='\"'" if '\\"' in line else ""
        raise csv.Error(f"{error}, in the row that begins on line {skipped + last + 1}. {advice}") from None


def trimmed(row: list[str]) -> list[str]:
    """A row's stripped cells, without the empty ones at its end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
