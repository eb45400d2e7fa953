"""The API for a LogicRiver's Python steps. It needs Python 3.8 or later, and only the standard library."""

from __future__ import annotations

import datetime
import decimal
import json
import math
import re
import runpy
import sys
import traceback
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

variables: dict[str, Any] = {}
"""The run's variables. Later steps see what the script sets or changes here."""

target: dict[str, Any] = {}
"""The Target's `connector` and its fields. A field such as `urlFrom` arrives as `url`, with the Secret's value."""

inputs: dict[str, str] = {}
"""For each step in `python.inputs`, the path of a file with its result."""

_folder = Path(__file__).parent
_table: dict[str, Any] | None = None
_NUMBERS = ["Int64", "Numeric", "Float64"]
_TEMPORAL = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?: (\d\d):(\d\d):(\d\d)(?:\.(\d{1,6}))?(\+00)?)?")


def return_table(rows: Any, columns: Sequence[str] = ()) -> None:
    """Returns rows for the step's `into`. They are written one at a time, so they need not fit in memory.

    `rows` can be dicts, sequences in the order of `columns`, or a pyarrow, pandas or Polars table.
    """
    global _table
    rows, table_columns = _rows_and_columns(rows)
    kinds: dict[str, str | None] = dict.fromkeys(columns or table_columns)
    names = list(kinds)
    count = 0
    with open(_folder / "table.rows", "wb") as file:
        for row in rows:
            if not isinstance(row, Mapping):
                if len(row) != len(names):
                    raise ValueError(f"a row has {len(row)} values, but `columns` has {len(names)} names")
                row = {name: row[index] for index, name in enumerate(names)}
            texts = {}
            for name, value in row.items():
                kind, texts[name] = _cell(value)
                kinds[name] = _widen(name, kinds.get(name), kind)
            file.write(len(kinds).to_bytes(4, "big") + b"".join(_framed(texts.get(name)) for name in kinds))
            count += 1
    fields = [
        {"name": str(name), "kind": "Other" if kind == "Numeric" else kind or "Text", "numeric": kind == "Numeric"}
        for name, kind in kinds.items()
    ]
    _table = {"fields": fields, "rows": count}


def _framed(text: str | None) -> bytes:
    if text is None:
        return b"\xff" * 4
    encoded = text.encode()
    return len(encoded).to_bytes(4, "big") + encoded


def _rows_and_columns(table: Any) -> tuple[Iterable[Any], Sequence[str]]:
    if hasattr(table, "iter_rows"):
        return table.iter_rows(), table.columns
    if hasattr(table, "itertuples"):
        return table.astype(object).where(table.notna(), None).itertuples(index=False, name=None), list(table.columns)
    if hasattr(table, "to_batches"):
        return _arrow_rows(table.to_batches(max_chunksize=4096)), table.schema.names
    if hasattr(table, "read_next_batch"):
        return _arrow_rows(table), table.schema.names
    return table, ()


def _arrow_rows(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield from batch.to_pylist()


def _widen(column: str, seen: str | None, kind: str | None) -> str | None:
    if seen is None or kind is None or seen == kind:
        return seen or kind
    if seen in _NUMBERS and kind in _NUMBERS:
        return max(seen, kind, key=_NUMBERS.index)
    raise TypeError(f"the column {column} has values of two types, {seen} and {kind}")


def _cell(value: Any) -> tuple[str | None, str | None]:
    """Returns a value's kind, and its text as PostgreSQL prints it."""
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if value is None:
        return None, None
    if isinstance(value, str):
        return "Text", value
    if isinstance(value, bool):
        return "Bool", "t" if value else "f"
    if isinstance(value, int):
        return "Int64" if -(2**63) <= value < 2**63 else "Numeric", str(int(value))
    if isinstance(value, float):
        return "Float64", repr(value) if math.isfinite(value) else str(decimal.Decimal(value))
    if isinstance(value, decimal.Decimal):
        return "Numeric", format(value, "f")
    if isinstance(value, datetime.datetime):
        if value.utcoffset() is None:
            return "Timestamp", datetime.datetime.isoformat(value, " ")
        utc = (value - value.utcoffset()).replace(tzinfo=None)
        return "TimestampTz", datetime.datetime.isoformat(utc, " ") + "+00"
    if isinstance(value, datetime.date):
        return "Date", value.isoformat()
    if isinstance(value, datetime.time) and value.tzinfo is None:
        return "Time", value.isoformat()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return "Bytes", "\\x" + value.hex()
    if isinstance(value, uuid.UUID):
        return "Uuid", str(value)
    if isinstance(value, (Mapping, list, tuple)):
        return "Jsonb", json.dumps(value, default=str)
    raise TypeError(f"Tailrace does not support the type {type(value).__name__}: convert the value to text or a number")


def _encode(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, Mapping):
        return {"row": [[str(name), _encode(field)] for name, field in value.items()]}
    if isinstance(value, (list, tuple, range)):
        return {"list": [_encode(item) for item in value]}
    kind, text = _cell(value)
    if kind is None:
        return "null"
    if kind in ("Date", "Timestamp", "TimestampTz"):
        return {"moment": [kind, text]}
    return {"bool": value} if kind == "Bool" else {"number" if kind in _NUMBERS else "text": text}


def _decode(encoded: Any) -> Any:
    if encoded == "null":
        return None
    [(tag, value)] = encoded.items()
    if tag == "row":
        return {name: _decode(field) for name, field in value}
    if tag == "list":
        return [_decode(item) for item in value]
    if tag == "number":
        return _number(value)
    return _temporal(value[1]) if tag == "moment" else value


def _number(text: str) -> int | float | decimal.Decimal:
    """Returns a Decimal only if a float would lose digits."""
    if text.lstrip("-").isdigit():
        return int(text)
    exact = decimal.Decimal(text)
    return float(text) if not exact.is_finite() or decimal.Decimal(repr(float(text))) == exact else exact


def _temporal(text: str) -> datetime.date | str:
    """Keeps a value as text if Python's datetime cannot hold it, such as infinity."""
    parts = _TEMPORAL.fullmatch(text)
    if not parts:
        return text
    *numbers, fraction, utc = parts.groups()
    if numbers[3] is None:
        return datetime.date(*map(int, numbers[:3]))
    zone = datetime.timezone(datetime.timedelta()) if utc else None
    return datetime.datetime(*map(int, numbers), int((fraction or "").ljust(6, "0")), tzinfo=zone)


def _run() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    variables.update({name: _decode(value) for name, value in request["variables"].items()})
    target.update(request["target"])
    inputs.update(request["inputs"])
    before = {name: _encode(value) for name, value in variables.items()}
    try:
        runpy.run_path("step.py", {"tailrace": sys.modules[__name__]}, "__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    except Exception as error:  # noqa: BLE001 (printed without this module's stack frames)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != "step.py":
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
    after = {str(name): _encode(value) for name, value in variables.items()}
    changed = {name: value for name, value in after.items() if before.get(name) != value}
    (_folder / "answer.json").write_text(json.dumps({"variables": changed, "table": _table}))
