"""Files of rows that are written as the rows come, so that memory does not grow with them."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]


class JsonTable:
    """A JSON list with a row on each line."""

    def __init__(self, path: Path) -> None:
        self._file, self.count = path.open("w"), 0
        self._file.write("[")

    def add(self, rows: Iterable[Row]) -> None:
        if lines := [json.dumps(row) for row in rows]:
            self._file.write(("," if self.count else "") + "\n" + ",\n".join(lines))
            self.count += len(lines)

    def close(self) -> None:
        with self._file:
            self._file.write("\n]\n")


class CsvTable:
    """A table for spreadsheets, which need the byte order mark to see that it is UTF-8."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._file = path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")
        self._writer, self._columns = csv.writer(self._file), columns
        self._writer.writerow(map(_cell, columns))

    def add(self, rows: Iterable[Row]) -> None:
        self._writer.writerows([_cell(row.get(c)) for c in self._columns] for row in rows)

    def close(self) -> None:
        self._file.close()


def _cell(value: Any) -> Any:
    """A text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value
