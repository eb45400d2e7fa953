"""Redshift's Data API and Athena's API."""

import base64
import functools
import hashlib
import hmac
import math
import re
from typing import Any

import engine
import sqlglot
from engine import Result, decimal, sql_type
from sqlglot import exp
from web import Api, Refused, Reply, Request, pages

SHARED = {"BOOLEAN": "boolean", "DATE": "date", "TIME": "time", "TIMESTAMP": "timestamp"}


def problem(kind: str, message: str) -> Reply:
    return Reply(400, {"__type": kind, "message": message})


def paged(rows: list[Any], body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    parts, number = pages(rows), int(body.get("NextToken", 0))
    return {"Records": parts[number]}, {"NextToken": str(number + 1)} if number + 1 < len(parts) else {}


def counted(rows: list[Any], body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """As many rows as are asked for, whatever their size. An empty page follows the first."""
    token, most = body.get("NextToken") or "0", body.get("MaxResults", 1000)
    if not 1 <= most <= 1000:
        raise Refused("MaxResults is from 1 to 1000")
    if token.startswith("empty "):
        return {"Rows": []}, {"NextToken": token.removeprefix("empty ")}
    start, end = int(token), int(token) + most
    return {"Rows": rows[start:end]}, {"NextToken": f"{'' if start else 'empty '}{end}"} if end < len(rows) else {}


class Aws(Api):
    throttled = problem("ThrottlingException", "Rate exceeded")
    service: str
    prefix: str

    def is_signed(self, request: Request) -> bool:
        """Signature Version 4."""
        pattern = rf"AWS4-HMAC-SHA256 Credential=dummy/(\d+/eu-west-1/{self.service}/aws4_request), SignedHeaders=(.+), Signature=(.+)"
        if not (found := re.fullmatch(pattern, request.headers["authorization"])):
            return False
        scope, names, signature = found.groups()
        headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
        canonical = f"POST\n/\n\n{headers}\n{names}\n{hashlib.sha256(request.body).hexdigest()}"
        text = f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        secret = f"AWS4{self.engine.store['key']}".encode()
        signed = functools.reduce(
            lambda key, part: hmac.digest(key, part.encode(), "sha256"), [*scope.split("/"), text], secret
        )
        return signed.hex() == signature

    def handle(self, request: Request) -> Reply:
        if not self.is_signed(request):
            return problem("InvalidSignatureException", "The request signature we calculated does not match")
        return Reply(200, self.call(request.headers["x-amz-target"].removeprefix(self.prefix), request.json()))

    def call(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class RedshiftEngine(engine.Engine):
    dialect = "redshift"

    def special(self, sql: str, db: Any) -> Result | None:
        if copy := re.fullmatch(r"COPY (\S+) FROM 's3://(.+)' IAM_ROLE default FORMAT AS PARQUET", sql):
            return self.insert(self.table(copy[1]), self.files(copy[2]), "BY POSITION")
        return None

    def adapt(self, node: exp.Expression) -> exp.Expression:
        return sql_type("BLOB") if isinstance(node, exp.DataType) and node.is_type("varbinary") else node


class Redshift(Aws):
    service, prefix = "redshift-data", "RedshiftData."
    types = SHARED | {"SMALLINT": "int2", "INTEGER": "int4", "BIGINT": "int8", "FLOAT": "float4", "DOUBLE": "float8"}
    types |= {"TIMESTAMP WITH TIME ZONE": "timestamptz", "BLOB": "varbyte"}

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine = RedshiftEngine()

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"region": "eu-west-1", "database": "shop", "workgroupName": "default", "endpoint": self.url}, {}

    def call(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        if operation.endswith("ExecuteStatement"):
            statements = body.get("Sqls") or [body["Sql"]]
            if len(statements) > 40 or any(len(sql.encode()) > 100_000 for sql in statements):
                raise problem("ValidationException", "A batch takes 40 statements of 100 KB")
            run = self.engine.run if "Sql" in body else self.engine.atomically
            self.once(body["ClientToken"], lambda: run(body.get("Sql") or statements))
            return {"Id": body["ClientToken"]}
        result = self.results[body["Id"]]
        if operation == "GetStatementResult":
            records = [[field or {"isNull": True} for field in row] for row in self.fields(result)]
            page, rest = paged(records, body)
            return page | rest | {"ColumnMetadata": [self.column(*each) for each in result.columns]}
        if self.is_slow():
            return {"Status": "STARTED"}
        if isinstance(result, Refused):
            return {"Status": "FAILED", "Error": "ERROR: relation does not exist" if result.missing else str(result)}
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


class AthenaEngine(engine.Engine):
    """DDL is Hive's. An external table is filled again before each statement that names it."""

    dialect = "trino"

    def __init__(self) -> None:
        super().__init__()
        self.external: dict[str, str] = {}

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
        return self.native(self.hive(sql))

    def hive(self, sql: str) -> str:
        sql = sqlglot.transpile(sql, read="hive", write="duckdb")[0].replace("TIMESTAMPTZ", "TIMESTAMP")
        return re.sub(r"ADD COLUMNS \((.*)\)", r"ADD COLUMN \1", sql)


class Athena(Aws):
    service, prefix = "athena", "AmazonAthena."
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

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"region": "eu-west-1", "location": "s3://lake/tables", "endpoint": self.url}, {}

    def call(self, operation: str, body: dict[str, Any]) -> dict[str, Any]:
        if operation == "StartQueryExecution":
            token, sql = body["ClientRequestToken"], body["QueryString"]
            if len(token) < 32 or len(sql.encode()) > 262_144 or self.queries.setdefault(token, sql) != sql:
                raise problem("InvalidRequestException", "The token or the query is not valid")
            self.once(token, lambda: self.engine.run(sql))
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
            status = {
                "State": "FAILED",
                "StateChangeReason": f"{'TABLE_NOT_FOUND' if result.missing else 'ERROR'}: {result}",
            }
        return {"QueryExecution": {"Status": {"State": "RUNNING"} if self.is_slow() else status}}

    def column(self, name: str, kind: str) -> dict[str, Any]:
        precision, scale = decimal(kind) or (0, 0)
        type_name = "decimal" if precision else self.types.get(kind, "varchar")
        return {"Name": name, "Type": type_name, "Precision": precision, "Scale": scale}
