"""Finds the header and the rows of a table, as spreadsheets save one."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice

import attrs

from sparseframe.errors import ConfigError, Unsuited, some

MAX_TEXT_BYTES = 2**30
_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
LABEL_NAMES = "label", "labels"
_HEADER_WITHIN = 20  # rows; a spreadsheet may have a title above it

Record = tuple[int, dict[str, object]]
"""A row's line, and its cells by the plain names of their columns."""


@attrs.frozen
class _Row:
    """A row, as one delimiter splits it."""

    delimiter: str
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def plain(name: str) -> str:
    return name.strip().casefold()


def filled_lines(content: str) -> Iterator[tuple[int, str]]:
    """With their numbers. Only those that are asked for are cut out."""
    lines = enumerate((match[0] for match in re.finditer("(?m)^.*$", content)), 1)
    return ((number, line) for number, line in lines if line.strip())


def table_records(content: str, delimiters: str, text_column: str, notes: list[str]) -> Iterator[Record]:
    """The rows under the header that names `text_column`. The likeliest of the `delimiters` comes first."""
    header = _find_header(content, delimiters, text_column, notes)
    names = header.cells
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ConfigError(f'line {header.line}: two columns are called "{repeated[0]}"')
    *titles, table = content.split("\n", header.line - 1)
    numbers = [number for number, title in enumerate(titles, 1) if title.strip(" ,;\t")]
    notes += [f"line {number} is above the header, and was taken for a title." for number in numbers]
    delimiter = ";" if len(names) == 1 and _quotes_semicolons(table) else header.delimiter
    if delimiter == "\t":
        _refuse_broken_cells(content)
    if header.filled == 1:  # more cells under it mean that it is a title, or that a text has been split
        names = names[: names.index(plain(text_column)) + 1]

    joined = list[str]()
    headers = list[str]()
    unnamed = set[int]()
    for line, cells in _cells("\n" * len(titles) + table, delimiter):
        if line <= header.line or not any(cell.strip() for cell in cells):
            continue
        if [plain(cell).lstrip("\ufeff") for cell in cells] == header.cells:
            headers.append(str(line))
            continue
        if breaks := sum(cell.count("\n") for cell in cells):
            joined.append(f"{line} to {line + breaks}")
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ConfigError(_too_wide(line, len(cells), header, delimiter))
        unnamed.update(k + 1 for k, cell in enumerate(cells) if cell.strip() and not names[k])
        yield line, {name: cell for name, cell in zip(names, [*cells, *[""] * len(names)], strict=False) if name}
    notes += [f"quotes join several lines into one row, at lines {some(joined)}."] if joined else []
    notes += [f"the header stands again at lines {some(headers)}, which were left out."] if headers else []
    notes += [f"column {number} has no name, and is not read." for number in sorted(unnamed)]


def delimiter_in_txt(content: str, text_column: str, notes: list[str]) -> str | None:
    """That of a table in a .txt, as spreadsheets save one; None for plain text. Labels must not be read as text."""
    for delimiter in "\t,;|":
        rows = [cells for _, cells in islice(_cells(content, delimiter, strict=False), 2 * _HEADER_WITHIN) if cells]
        for position, cells in enumerate(rows[:_HEADER_WITHIN]):
            names = {plain(cell) for cell in cells} - {""}
            below = rows[position + 1 :]
            is_lone = position == 0 and names == {plain(text_column)} and delimiter == "\t"
            is_named = len(names) > 1 and names & {plain(text_column), *LABEL_NAMES}
            is_short = all(len(name.split(maxsplit=3)) <= 3 for name in names)
            fits = sum(len(row) == len(cells) for row in below) > len(below) / 2
            if is_lone or (is_named and is_short and fits):
                return delimiter
        if len(rows) > 1 and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and all(row[0] for row in rows):
            label = r"\S*" if delimiter == "\t" else r"-?\d(\.\d+)?"
            if all(re.fullmatch(label, row[-1].strip()) for row in rows[1:]) and (delimiter == "\t" or rows[2:]):
                raise Unsuited(
                    f"its lines have columns between {_NAMES[delimiter]}s, the last like labels, and none is called "
                    f'"{text_column}"; set text_column, or add a header'
                )
            notes += ["each of its lines has tabs, and is read as one text."] * (delimiter == "\t")
    return None


def possible_headers(content: str, delimiters: str) -> list[list[str]]:
    """The first rows, as each delimiter splits them. The likeliest header comes first."""
    rows = sorted(_first_rows(content, delimiters), key=lambda row: (row.filled <= 1, row.line, -row.filled))
    return [row.cells for row in rows]


def _first_rows(content: str, delimiters: str) -> list[_Row]:
    return [
        _Row(delimiter, line, [plain(cell) for cell in cells])
        for delimiter in delimiters
        for line, cells in islice(_cells(content, delimiter, strict=False), _HEADER_WITHIN + 1)
    ]


def _find_header(content: str, delimiters: str, text_column: str, notes: list[str]) -> _Row:
    """The first row that names the text column, by whichever delimiter splits it most; unless that is a title."""
    rows = _first_rows(content, delimiters)
    found = [row for row in rows if plain(text_column) in row.cells]
    found.sort(key=lambda row: (row.line, -len(row.cells)))
    later = [row for row in found if row.line > found[0].line and row.cells != found[0].cells]
    header = next((row for row in later if _ends_titles(row, found[0], rows)), found[0])
    if (
        later
        and header is found[0]
        and later[0].cells.index(plain(text_column)) != header.cells.index(plain(text_column))
    ):
        notes.append(
            f'line {later[0].line} also holds "{text_column}", and was taken for data under line {header.line}.'
        )
    return header


def _ends_titles(row: _Row, first: _Row, rows: list[_Row]) -> bool:
    """Whether only it names the labels too; or all rows above it are lone cells, and those below have its width."""
    if set(row.cells) & set(LABEL_NAMES) and not set(first.cells) & set(LABEL_NAMES):
        return True
    others = [other for other in rows if other.delimiter == row.delimiter and other.filled]
    widths = {len(other.cells) for other in others if other.line > row.line}
    are_titles = all(other.filled == 1 < row.filled for other in others if other.line < row.line)
    return are_titles and widths == {len(row.cells)}


def _quotes_semicolons(table: str) -> bool:
    """A lone column shows its delimiter only in which cells are quoted: here, one with a semicolon and no comma."""
    return re.search(r'(?m)^"[^",\n]*;[^",\n]*"$', table) is not None and not re.search(r'(?m)^[^"\n;]*;', table)


def _too_wide(line: int, count: int, header: _Row, delimiter: str) -> str:
    advice = f"put quotes around a text that holds a {_NAMES[delimiter]}"
    if delimiter == "\t":
        advice = "if a text holds a tab, save the file as .csv or .jsonl"
    elif header.filled == 1:
        advice = (
            f"if line {header.line} is a title, set text_column; if each line is one text, {advice}, "
            "or save the file as .txt"
        )
    return f"line {line} has {count} fields, and the header has {header.filled}; {advice}"


def _cells(content: str, delimiter: str, *, strict: bool = True) -> Iterable[tuple[int, list[str]]]:
    if delimiter == "\t":
        # In a TSV a quote is an ordinary character, or one at a sentence's start would swallow the rows after it.
        yield from ((number, [unquoted(cell) for cell in line.split("\t")]) for number, line in filled_lines(content))
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    reader = csv.reader(
        (match[0] for match in re.finditer(r".*\n|.+", content)),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"line {line} has an unmatched quote: {error}") from error


def _refuse_broken_cells(content: str) -> None:
    for cell in re.finditer(r'(?<![^\t\n])"(?:[^"\t]|"")*+"(?![^\t\n])', content):
        if "\n" in cell[0]:
            first, last = (content.count("\n", 0, place) + 1 for place in cell.span())
            raise ConfigError(
                f"lines {first} to {last} may be one quoted cell or several rows; save the file as .csv or .jsonl"
            )


def unquoted(cell: str) -> str:
    """Undo the quoting that spreadsheets put around a whole cell."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell
