"""Redshift's Data API."""

import base64
import math
import re
from typing import Any, ClassVar

import engine
import pyarrow
from aws_api import SHARED, Aws, problem
from engine import Result, decimal, sql_type
from layouts import NAME, TABLE, Layouts
from sqlglot import exp
from web import Refused, pages

REFUSALS = {
    r"^DELETE .* EXISTS \(.*(OVER \(|UNION ALL)": "This type of correlated subquery pattern is not supported yet",
    r'^(CREATE|ALTER) TABLE .*"oid" ': 'column name "oid" conflicts with a system column name',
    r"DECIMAL\(38, 38\)": "DECIMAL scale 38 must be between 0 and 37",
}


def paged(rows: list[Any], body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    parts, number = pages(rows), int(body.get("NextToken", 0))
    return {"Records": parts[number]}, {"NextToken": str(number + 1)} if number + 1 < len(parts) else {}


class RedshiftEngine(engine.Engine):
    dialect = "redshift"

    def __init__(self) -> None:
        super().__init__()
        self.layouts = Layouts(r"(?<=\)) (?:DIST|SORT)KEY .*$", locks_names=False)
        self.db.execute("CREATE MACRO bytes_in(x VARCHAR) AS strlen(x), (x BLOB) AS octet_length(x)")
        self.db.execute("CREATE MACRO piece(x, start, length) AS x[start : start + length - 1]")

    def run(self, sql: str, db: Any = None) -> Result:
        for pattern, message in REFUSALS.items():
            if re.search(pattern, sql, re.DOTALL):
                raise Refused(message)
        result = super().run(sql, db)
        # Redshift chooses a sort key for a table that has none.
        if (created := re.match(rf"CREATE TABLE ({TABLE}) \(({NAME})", sql)) and not self.layouts.of(created[1]):
            self.layouts.set(created[1], f"SORTKEY AUTO ({created[2]})")
        return result

    def special(self, sql: str, db: Any) -> Result | None:
        if copy := re.fullmatch(r"COPY (\S+) FROM 's3://(.+)' IAM_ROLE default FORMAT AS PARQUET", sql):
            files = self.files(copy[2])
            if any(overflows(column) for file in files for column in file.columns):
                raise Refused("Spectrum Scan Error: Numeric data overflow")
            return self.insert(self.table(copy[1]), files, "BY POSITION")
        if keys := re.search("svv_redshift_columns .* schema_name = '(.+)' AND table_name = '(.+)' AND", sql):
            return Result(
                [("column_name", "VARCHAR")], [[name] for name in self.layouts.columns(".".join(keys.groups()))]
            )
        return None

    def translate(self, sql: str) -> str:
        return super().translate(sql.replace("OCTET_LENGTH(", "bytes_in(").replace("SUBSTRING(q.v", "piece(q.v"))

    def adapt(self, node: exp.Expression) -> exp.Expression:
        if isinstance(node, exp.DataType) and node.sql().upper() == "SUPER":
            return sql_type("JSON")
        if isinstance(node, exp.Anonymous) and node.name in ("JSON_PARSE", "JSON_SERIALIZE"):
            return exp.Cast(this=node.expressions[0], to=sql_type("JSON" if node.name == "JSON_PARSE" else "TEXT"))
        return sql_type("BLOB") if isinstance(node, exp.DataType) and node.is_type("varbinary") else node


def overflows(column: pyarrow.ChunkedArray) -> bool:
    """A decimal of 19 digits has 64 bits."""
    if not pyarrow.types.is_decimal(column.type) or column.type.precision != 19:
        return False
    return any(abs(value.scaleb(column.type.scale)) >= 2**63 for value in column.drop_null().to_pylist())


class Redshift(Aws):
    texts: ClassVar = {
        "no table": "ERROR: relation does not exist",
        "no schema": "ERROR: schema does not exist",
        "denied": "ERROR: permission denied for relation",
        "busy": "ERROR: 1023 DETAIL: Serializable isolation violation on table",
    }
    types = SHARED | {"SMALLINT": "int2", "INTEGER": "int4", "BIGINT": "int8", "FLOAT": "float4", "DOUBLE": "float8"}
    types |= {"TIMESTAMP WITH TIME ZONE": "timestamptz", "BLOB": "varbyte", "JSON": "super"}

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine = RedshiftEngine()

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"region": "eu-west-1", "database": "shop", "workgroupName": "default", "endpoint": self.url}, {}

    def call(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        if operation.endswith("ExecuteStatement"):
            statements = body.get("Sqls") or [body["Sql"]]
            if len(statements) > 40 or sum(len(sql.encode()) for sql in statements) > 100_000:
                raise problem("ValidationException", "A batch takes 40 statements, and 100 KB")
            run = self.engine.run if "Sql" in body else self.engine.atomically
            self.once(body["ClientToken"], lambda: run(body.get("Sql") or statements))
            return {"Id": body["ClientToken"]}
        result = self.results[body["Id"]]
        if operation == "GetStatementResult":
            records = [[field or {"isNull": True} for field in row] for row in self.fields(result)]
            page, rest = paged(records, body)
            if any(sum(len((value or "").encode()) for value in row) > 65_536 for row in result.rows):
                raise problem("ValidationException", "Packet for query is too large")
            return page | rest | {"ColumnMetadata": [self.column(*each) for each in result.columns]}
        if self.is_slow():
            return {"Status": "STARTED"}
        if isinstance(result, Refused):
            return {"Status": "FAILED", "Error": self.text_of(result)}
        return {"Status": "FINISHED"}

    def column(self, name: str, kind: str) -> dict[str, Any]:
        precision, scale = decimal(kind) or (0, 0)
        type_name = "numeric" if precision else self.types.get(kind, "varchar")
        return {"name": name, "typeName": type_name, "precision": precision, "scale": scale}

    def fields(self, result: Result) -> list[list[Any]]:
        def field(kind: str, value: str) -> dict[str, Any]:
            if kind in ("FLOAT", "DOUBLE"):
                return {"doubleValue": float(value) if math.isfinite(float(value)) else value}
            if kind in ("SMALLINT", "INTEGER", "BIGINT"):
                return {"longValue": int(value)}
            if kind == "BLOB":
                return {"blobValue": base64.b64encode(bytes.fromhex(value)).decode()}
            return {"booleanValue": value == "true"} if kind == "BOOLEAN" else {"stringValue": value}

        return [[{"stringValue": ""} if each == "" else each for each in row] for row in result.map(field)]
