"""Athena's API, and the versions of its tables in Glue."""

import collections
import re
from typing import Any, ClassVar

import engine
import sqlglot
from aws_api import SHARED, Aws, problem
from engine import Result, decimal
from layouts import TABLE, Layouts, plain
from values import is_list
from web import Refused, Reply, Request


def counted(rows: list[Any], body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """As many rows as are asked for, whatever their size. An empty page follows the first."""
    token, most = body.get("NextToken") or "0", body.get("MaxResults", 1000)
    if not 1 <= most <= 1000:
        raise Refused("MaxResults is from 1 to 1000")
    if token.startswith("empty "):
        return {"Rows": []}, {"NextToken": token.removeprefix("empty ")}
    start, end = int(token), int(token) + most
    return {"Rows": rows[start:end]}, {"NextToken": f"{'' if start else 'empty '}{end}"} if end < len(rows) else {}


class AthenaEngine(engine.Engine):
    """DDL is Hive's. An external table is filled again before each statement that names it."""

    dialect = "trino"

    def __init__(self) -> None:
        super().__init__()
        self.external: dict[str, str] = {}
        self.layouts = Layouts(r" PARTITIONED BY \(.*\)(?= LOCATION)", locks_names=True)

    def special(self, sql: str, db: Any) -> Result | None:
        for table, folder in self.external.items():
            if table in sql:
                db.execute(f"DELETE FROM {table}")
                self.insert(table, self.files(folder))
        iceberg = r" WITH \(table_type = 'ICEBERG', is_external = false, location = 's3://[^']+'\)"
        if re.match(r'CREATE TABLE "', sql) and re.search(iceberg, sql):
            return self.native(self.translate(re.sub(iceberg, "", sql)))
        if not re.match("CREATE|ALTER|DROP", sql):
            return None
        if external := re.fullmatch(r"CREATE EXTERNAL TABLE (\S+) (.*) STORED AS PARQUET LOCATION 's3://(.+)'", sql):
            db.execute(self.hive(f"CREATE TABLE {external[1]} {external[2]}"))
            self.external[external[1].replace("`", '"')] = external[3]
            return Result()
        if dropped := re.fullmatch(r"DROP TABLE IF EXISTS (\S+)", sql):
            self.external.pop(dropped[1].replace("`", '"'), None)
        sql = re.sub(r" LOCATION 's3://[^']+' TBLPROPERTIES \('table_type' = 'ICEBERG'\)$", "", sql)
        sql = re.sub(r"CHANGE COLUMN (\S+) (\S+) .*", r"RENAME COLUMN \1 TO \2", sql)
        if renamed := re.fullmatch(r"ALTER TABLE (\S+) RENAME TO \S+\.(\S+)", sql):
            return self.native(f"ALTER TABLE {renamed[1]} RENAME TO {renamed[2]}".replace("`", '"'))
        return self.native(self.hive(sql))

    def hive(self, sql: str) -> str:
        sql = sqlglot.transpile(sql, read="hive", write="duckdb")[0].replace("TIMESTAMPTZ", "TIMESTAMP")
        return re.sub(r"ADD COLUMNS \((.*)\)", r"ADD COLUMN \1", sql)


class Athena(Aws):
    texts: ClassVar = {
        "no table": "TABLE_NOT_FOUND: Table does not exist",
        "no schema": "Cannot find or access the specified table",
        "denied": "Insufficient Lake Formation permission(s): AccessDeniedException",
        "busy": "ICEBERG_COMMIT_ERROR: Failed to commit Iceberg update to table",
    }
    types = SHARED | {
        "INTEGER": "integer",
        "BIGINT": "bigint",
        "FLOAT": "float",
        "DOUBLE": "double",
        "BLOB": "varbinary",
    }

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine, self.queries = AthenaEngine(), {}
        self.versions: dict[str, list[int]] = collections.defaultdict(list)

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {
            "region": "eu-west-1",
            "location": "s3://lake/tables",
            "endpoint": self.url,
            "glueEndpoint": self.url,
        }, {}

    def steer(self, request: Request) -> Reply:
        return Reply(200, self.versions) if request.path == "/stand-in/versions" else super().steer(request)

    def run(self, sql: str) -> Result:
        result = self.engine.run(sql)
        if written := re.match(rf"(?:INSERT INTO|MERGE INTO|DELETE FROM) ({TABLE})", sql):
            versions = self.versions[plain(written[1])]
            versions.append(max(versions, default=0) + 1)
        return result

    def glue(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        versions = self.versions[f"{body['DatabaseName']}.{body['TableName']}"]
        if operation == "GetTableVersions":
            return {"TableVersions": [{"VersionId": str(each)} for each in versions[::-1][: body["MaxResults"]]]}
        for each in body["VersionIds"]:
            versions.remove(int(each))
        return {}

    def call(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        if "TableVersion" in operation:
            return self.glue(operation, body)
        if operation == "StartQueryExecution":
            token, sql = body["ClientRequestToken"], body["QueryString"]
            if len(token) < 32 or len(sql.encode()) > 262_144 or self.queries.setdefault(token, sql) != sql:
                raise problem("InvalidRequestException", "The token or the query is not valid")
            self.once(token, lambda: self.run(sql))
            return {"QueryExecutionId": token}
        result = self.results[body["QueryExecutionId"]]
        if operation == "GetQueryResults":
            rows = result.map(lambda kind, value: bytes.fromhex(value).hex(" ") if kind == "BLOB" else value)
            rows = [[name for name, _ in result.columns], *rows]
            data = [{"Data": [{} if value is None else {"VarCharValue": value} for value in row]} for row in rows]
            page, rest = counted(data, body)
            about = {"ColumnInfo": [self.column(*each) for each in result.columns]}
            return {"ResultSet": page | {"ResultSetMetadata": about}} | rest
        status = {"State": "SUCCEEDED"}
        if isinstance(result, Refused):
            status = {"State": "FAILED", "StateChangeReason": self.text_of(result)}
        return {"QueryExecution": {"Status": {"State": "RUNNING"} if self.is_slow() else status}}

    def column(self, name: str, kind: str) -> dict[str, Any]:
        precision, scale = decimal(kind) or (0, 0)
        type_name = "decimal" if precision else self.types.get(kind, "array" if is_list(kind) else "varchar")
        return {"Name": name, "Type": type_name, "Precision": precision, "Scale": scale}
