"""Finds how a CSV or TSV file is laid out, and reads its rows.

Python's own reader splits the cells. Arrow's cannot be made strict: it drops the quotation marks of `"Hi" she said`,
and after one that is never closed it takes all later rows for one cell.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

Lines = Callable[[], Iterable[str]]  # reads the file from its start

NO_HEADER = 0

_SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    header: int  # the line that names the columns, from 1
    is_quoted: bool = True


def find_layout(lines: Lines, is_tsv: bool, separator: str | None, header: int | None) -> Layout:
    """Fills in what the user has not given."""
    sample = list(islice(lines(), (header or 0) + _SAMPLED_ROWS))
    if sample and (named := re.fullmatch(r"sep=(.)\s*", sample[0], re.DOTALL)):  # Excel's way of naming it
        separator, sample[0] = separator or named[1], "\n"
    if is_tsv and separator is None:
        first = next((line for line in sample if line.strip()), "")
        is_misnamed = not any("\t" in line for line in sample) and any(each in first for each in _SEPARATORS)
        separator = None if is_misnamed else "\t"
    if header:
        sample[: header - 1] = ["\n"] * len(sample[: header - 1])
    _, separator, line, names = max(
        (_judge(sample, each, may_have_title=header is None) for each in separator or _SEPARATORS),
        key=lambda judged: judged[0],
    )
    if header is None and (
        doubt := _doubt_about_header(names, is_above_gap="".join(sample[line : line + 1]).isspace())
    ):
        option = f"--format {'tsv' if is_tsv else 'csv'}:header"
        raise ValueError(
            f"line {line} should name the columns, but {doubt}. Use {option}={line} if it does, the number of "
            f"another line that does, or {option}=none"
        )
    layout = Layout(separator, line if header is None else header)
    return _with_quoting(lines, layout) if separator == "\t" else layout


def _judge(sample: list[str], separator: str, may_have_title: bool) -> tuple[tuple[int, ...], str, int, list[str]]:
    """How well a separator suits the sample, and the header that it gives, with that row's line.

    Above the header there may be titles: rows with only their first cell filled, or narrower ones above a gap.
    """
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    rows, start = [], 1
    for row in reader:
        if cells := _trimmed(row):
            rows.append((start, cells, len(row)))
        start = reader.line_num + 1
    if not rows:
        return (0,), separator, 1, []
    usual = Counter(width for _, _, width in rows[len(rows) // 2 :]).most_common(1)[0][0]
    titles = 0
    for place in range(len(rows) - 1 if may_have_title else 0):
        (line, cells, _), (next_line, next_cells, next_width) = rows[place : place + 2]
        if len(cells) > 1 and len(cells) >= usual:
            break
        is_title = (len(cells) == 1 and titles == place) or (next_line > line + 1 and len(cells) < len(next_cells))
        titles = place + 1 if is_title and (len(next_cells) == 1 or next_width >= usual) else titles
    for first in (titles, 0):
        line, names, _ = rows[first]
        fitting = sum(len(cells) <= len(names) <= width for _, cells, width in rows[first:])
        if len(names) > 1 and 2 * fitting > len(rows) - first and (not first or len(rows) > first + 1):
            return (1, -first, fitting, len(names)), separator, line, names
    return (0, len(names)), separator, line, names


def _doubt_about_header(names: list[str], is_above_gap: bool) -> str | None:
    if (filled := list(filter(None, names))) and all(map(_NUMBER.fullmatch, filled)):
        return "has only numbers"
    if filled and "" in names[names.index(filled[0]) :]:  # pandas leaves the first ones, of its index, unnamed
        return "leaves some out"
    return "may be a title" if len(names) == 1 and (is_above_gap or names[0].startswith("#")) else None


def _with_quoting(lines: Lines, layout: Layout) -> Layout:
    """Some programs quote the cells of a TSV file, and to others a quotation mark is a letter like any other."""
    try:
        for _ in read_rows(lines, layout):
            pass
    except csv.Error:
        plain = replace(layout, is_quoted=False)
        if len({len(row) for _, row in read_rows(lines, plain) if row}) == 1:
            return plain
    return layout


def read_rows(lines: Lines, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row from the header on, with the number of its last line. A blank line has no cells."""
    csv.field_size_limit(1 << 30)
    skipped, is_tsv = max(layout.header - 1, 0), layout.separator == "\t"
    line = ""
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
            if is_tsv and reader.line_num > last + 1 and any("\n" in cell and "\t" in cell for cell in row):
                raise csv.Error("a stray quotation mark joins several rows")
            last = reader.line_num
            yield skipped + last, [] if len(row) == 1 and line.isspace() else row
    except csv.Error as error:
        advice = 'A cell that begins with " must be quoted whole, with each " inside it doubled'
        raise csv.Error(f"{error}, in the row that begins on line {skipped + last + 1}. {advice}") from None


def column_names(header: list[str]) -> list[str]:
    names = _trimmed(header)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"its header must name each column once, but has {repeated[0]!r} twice")
    return names


def record(file: str, names: list[str], entry: tuple[int, list[str]]) -> dict[str, str] | ValueError:
    line, cells = entry[0], [cell.strip() for cell in entry[1]]
    if len(cells) < len(names) or any(cells[len(names) :]):
        return ValueError(
            f"line {line} of {file} has {len(cells)} cells, but the columns are {names}. If they are not, "
            "name the header's line and the separator, as in --format 'csv:header=3:sep=;'"
        )
    return dict(zip(names, cells, strict=False))


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
