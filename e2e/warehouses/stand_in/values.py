"""Prints the values that an engine returns in a form that PostgreSQL reads."""

import json
import re


def is_list(kind: str) -> bool:
    return kind.endswith("[]") or kind.upper().startswith("ARRAY")


def for_postgres(kind: str, value: str) -> str:
    if not is_list(kind):
        return "\\x" + value if kind == "BLOB" else value
    quoted = (each is not None and re.sub(r'["\\]', r"\\\g<0>", str(each)) for each in json.loads(value))
    return "{" + ",".join("NULL" if each is False else f'"{each}"' for each in quoted) + "}"
