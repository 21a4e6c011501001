"""Reads a user's cases from a CSV file, as a spreadsheet saves it."""

import csv
import io
import re
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from .case import SIZES, Case
from .operations import OPERATIONS

COLUMNS = [field.name for field in fields(Case)]
# Other tools' names for them, without spaces or underscores.
COLUMN_SPELLINGS = {
    **dict.fromkeys(("b", "batchsize", "batchcount"), "batch"),
    **dict.fromkeys(("g", "numgroups"), "groups"),
    **dict.fromkeys(("indtype", "inputdtype"), "dtype"),
    **dict.fromkeys(("outdtype", "outputdtype"), "out"),
}
BIAS_SPELLINGS = {"1": "true", "yes": "true", "0": "false", "no": "false", "none": "false"}
DTYPE_SPELLINGS = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "float": "float32"}


def read_cases(path: Path, defaults: Case) -> list[Case]:
    """One case a row. Columns are found by name, others are named as ignored, and empty cells come from `defaults`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            titles = next((row for row in reader if {"m", "n", "k"} <= set(_column_names(row))), [])
        except csv.Error:
            continue
        if header := _column_names(titles):
            break
    else:
        raise ValueError(f"{path}: no header row with the columns m, n and k")
    try:
        if repeated := [name for name in COLUMNS if header.count(name) > 1]:
            raise ValueError(f"the column {repeated[0]} appears twice")
        cases = [_case(header, row, defaults) for row in reader if _holds_data(row, header)]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    if not cases:
        raise ValueError(f"{path}: no rows under the header")
    if ignored := [title.strip() for title, name in zip(titles, header, strict=True) if name and name not in COLUMNS]:
        print(f"{path}: ignoring the columns {', '.join(map(repr, ignored))}", file=sys.stderr)
    return cases


def _column_names(row: list[str]) -> list[str]:
    words = (re.sub(r"[\s_]", "", cell).lower() for cell in row)
    return [COLUMN_SPELLINGS.get(word, word) for word in words]


def _holds_data(row: list[str], header: list[str]) -> bool:
    is_comment = bool(row) and row[0].startswith("#") and not any(row[1:])
    words = _column_names(row)
    return any(words) and not is_comment and words != header and words[0] not in ("total", "sum")


def _case(header: list[str], row: list[str], defaults: Case) -> Case:
    if any(cell.strip() for cell in row[len(header) :]):
        raise ValueError(f"{len(row)} cells under a header of {len(header)}")
    cells = {name: cell.strip() for name, cell in zip(header, row, strict=False) if name in COLUMNS and cell.strip()}
    if missing := [name for name in "mnk" if name not in cells]:
        raise ValueError(f"{missing[0]} is empty")
    values: dict[str, Any] = {name: _value(name, cell) for name, cell in cells.items()}
    if values.get("out") == values.get("dtype", defaults.dtype):
        values["out"] = "same"
    case = replace(defaults, **values)
    if case.op not in OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(OPERATIONS)}, got {case.op!r}")
    return case


def _value(name: str, cell: str) -> int | str:
    if name in SIZES:
        return _whole_number(name, cell)
    if name == "family":
        return " ".join(cell.split())
    word = cell.lower().removeprefix("torch.")
    return (BIAS_SPELLINGS if name == "bias" else DTYPE_SPELLINGS).get(word, word)


def _whole_number(name: str, cell: str) -> int:
    if re.fullmatch(r"\d{1,3}[.,]000", cell):
        raise ValueError(f"{name} is {cell!r}, which could be {cell[:-4]} or {cell[:-4]}000: write digits only")
    if match := re.fullmatch(r"\+?(\d+|[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?:[.,]00?)?", cell):
        return int(re.sub(r"\D", "", match[1]))
    if match := re.fullmatch(r"(\d)[.,]?(\d*)[eE]\+?(\d{1,3})", cell):
        digits, length = match[1] + match[2], int(match[3]) + 1
        if len(digits) >= length and not digits[length:].strip("0"):  # with fewer digits, it may have been rounded
            return int(digits[:length])
    raise ValueError(f"{name} must be a positive whole number in digits, got {cell!r}")
