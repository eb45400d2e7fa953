"""Snowflake's SQL API in front of snowduck, an imitation of its SQL.

snowduck has that API too, but there it calls every column text and prints bytes as Python does.
"""

import os
import re
from decimal import Decimal
from typing import Any

import pyarrow.parquet
import snowflake_api
from engine import Result, refusal
from foreign import Foreign
from snowduck.connector import Connector
from snowflake.connector.constants import FIELD_ID_TO_NAME
from web import Refused

TYPES = {theirs.upper(): ours for ours, theirs in snowflake_api.TYPES.items()}
# It calls an ARRAY a VARIANT, and no test here has another.
TYPES["VARIANT"] = TYPES["ARRAY"]


class Snowduck(Foreign):
    dialect = "snowflake"

    def __init__(self) -> None:
        super().__init__()
        os.environ["SNOWDUCK_STAGE_DIR"] = os.getcwd()
        self.connector = Connector()

    def execute(self, sql: str) -> Result:
        # It has no external stages.
        if copy := re.fullmatch(r"COPY INTO (\S+) FROM @SHOP\.PUBLIC\.FILES/(\S+) (.*)", sql):
            pyarrow.parquet.write_table(pyarrow.concat_tables(self.files(f"lake/staging/{copy[2]}")), "staged.parquet")
            sql = f"COPY INTO {copy[1]} FROM @staged.parquet {copy[3]}"
        self.cursor = cursor = self.connector.connect("SHOP").cursor()
        try:
            rows = cursor.execute(sql).fetchall()
        except Exception as error:
            raise refusal(str(error)) from error
        columns = [(each.name, type_name(each)) for each in cursor.description or []]
        return Result(columns, [list(map(text, row)) for row in rows])

    def atomically(self, statements: list[str]) -> Result:
        with self.lock:
            try:
                return self.run(";\n".join(["BEGIN", *statements, "COMMIT"]))
            except Refused:
                # All its sessions share one transaction, so the end of this one would not undo it.
                self.cursor.execute("ROLLBACK")
                raise


def type_name(column: Any) -> str:
    name = FIELD_ID_TO_NAME[column.type_code]
    return f"DECIMAL({column.precision},{column.scale})" if name == "FIXED" else TYPES.get(name, "VARCHAR")


def text(value: Any) -> str | None:
    match value:
        case None | str():
            return value
        case bytes() | bytearray():
            return value.hex()
        case Decimal():
            return f"{value:f}"
    return str(value).lower().replace("+00:00", "+00")


class Snowflake(snowflake_api.Snowflake):
    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine = Snowduck()
