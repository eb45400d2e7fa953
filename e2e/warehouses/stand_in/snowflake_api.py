"""Snowflake's SQL API."""

import base64
import datetime
import gzip
import hashlib
import json
import re
from decimal import Decimal
from typing import Any

import engine
from engine import Result, decimal, sql_type
from layouts import TABLE, Layouts
from sqlglot import exp
from web import Api, Identity, Refused, Reply, Request, key, pages

TYPES = {"BOOLEAN": "boolean", "DOUBLE": "real", "DATE": "date", "TIME": "time", "BLOB": "binary"}
TYPES |= {
    "TIMESTAMP": "timestamp_ntz",
    "TIMESTAMP WITH TIME ZONE": "timestamp_tz",
    "VARCHAR[]": "array",
    "JSON": "variant",
}
LOCKED = "Statement has locked table and was aborted, because the number of waiters for this lock exceeds the limit."


class Engine(engine.Engine):
    dialect = "snowflake"

    def __init__(self) -> None:
        super().__init__()
        self.layouts = Layouts(r" CLUSTER BY \(.*\)$", locks_names=False)

    def special(self, sql: str, db: Any) -> Result | None:
        if altered := re.fullmatch(rf"ALTER TABLE ({TABLE}) (?:DROP CLUSTERING KEY|(CLUSTER BY .*))", sql):
            self.layouts.set(altered[1], altered[2] or "")
            return Result()
        if copy := re.fullmatch(r"COPY INTO (\S+) FROM @SHOP\.PUBLIC\.FILES/(\S+) FILE_FORMAT = .*", sql):
            return self.insert(self.table(copy[1]), self.files(f"lake/staging/{copy[2]}"))
        return None

    def adapt(self, node: exp.Expression) -> exp.Expression:
        if isinstance(node, exp.ToChar) and "EEEE" in str(node.args.get("format")):
            return exp.Anonymous(this="printf", expressions=[exp.Literal.string("%+.16e"), node.this])
        # An ARRAY holds values of any type, which DuckDB's lists do not.
        if isinstance(node, exp.DataType) and node.is_type("array", "variant"):
            return sql_type("VARCHAR[]" if node.is_type("array") else "JSON")
        if isinstance(node, exp.Identifier) and not node.quoted:
            node.set("this", node.name.upper())
        return node


def column(name: str, kind: str) -> dict[str, Any]:
    digits = (38, 0) if kind.endswith(("INT", "INTEGER")) else decimal(kind)
    precision, scale = digits or (None, None)
    return {
        "name": name,
        "type": "fixed" if digits else TYPES.get(kind, "text"),
        "precision": precision,
        "scale": scale,
    }


def wire(kind: str, value: str) -> str:
    epoch = datetime.datetime(1970, 1, 1)
    if kind == "DOUBLE":
        return f"{float(value):.10g}"
    if kind == "DATE":
        return str((datetime.datetime.fromisoformat(value) - epoch).days)
    if kind.startswith("TIME"):
        moment = datetime.datetime.fromisoformat("1970-01-01 " + value if kind == "TIME" else value.removesuffix("+00"))
        seconds = Decimal((moment - epoch) // datetime.timedelta(microseconds=1)) / 1_000_000
        return f"{seconds:.9f}" + (" 1440" if "ZONE" in kind else "")
    return value


class Snowflake(Api):
    texts = dict.fromkeys(
        ["no table", "no schema", "denied"], "SQL compilation error:\nObject does not exist or not authorized."
    ) | {"busy": LOCKED}

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.has_open_transaction = False
        self.engine, self.identity = Engine(), Identity()

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        spec = {"account": "org-account", "user": "loader", "database": "SHOP", "stage": "SHOP.PUBLIC.FILES"}
        return spec | {"privateKeyFrom": key("login"), "endpoint": self.url}, {"login": self.identity.pem}

    def expect_token(self, request: Request) -> None:
        user, fingerprint = "ORG-ACCOUNT.LOADER", base64.b64encode(hashlib.sha256(self.identity.public).digest())
        token = request.headers["authorization"].removeprefix("Bearer ")
        is_signed = self.identity.has_signed(token, sub=user, iss=f"{user}.SHA256:{fingerprint.decode()}")
        if not is_signed or request.headers["x-snowflake-authorization-token-type"] != "KEYPAIR_JWT":
            raise Reply(401, {"code": "390144", "message": "JWT token is invalid."})

    def handle(self, request: Request) -> Reply:
        self.expect_token(request)
        if found := request.match("GET", "/api/v2/statements/(.+)"):
            return self.status(found[1], int(request.query.get("partition", 0)))
        handle = request.query["requestId"]
        if request.query.get("retry") != "true":
            self.results.pop(handle, None)
        self.once(handle, lambda: self.execute(request.json()))
        return Reply(202, {"statementHandle": handle}) if self.is_slow() else self.status(handle, 0)

    def execute(self, body: dict[str, Any]) -> Result:
        statements = self.engine.split(body["statement"])
        if len(statements) != int(body["parameters"]["MULTI_STATEMENT_COUNT"]):
            raise Refused("Actual statement count did not match the desired statement count")
        if statements[-1] != "COMMIT":
            return self.engine.run(body["statement"])
        if self.has_open_transaction:
            raise Refused("", "busy")
        begin = statements.index("BEGIN")
        try:
            return self.engine.atomically(statements[begin + 1 : -1])
        except Refused:
            # An error ends the script, but not its transaction, which keeps its locks.
            self.has_open_transaction = statements[:begin] != ["ALTER SESSION SET TRANSACTION_ABORT_ON_ERROR = TRUE"]
            raise

    def status(self, handle: str, partition: int) -> Reply:
        result = self.results[handle]
        if isinstance(result, Refused):
            return Reply(422, {"code": "002003", "message": self.text_of(result), "statementHandle": handle})
        parts = pages(result.map(wire))
        if partition:
            return Reply(
                200, gzip.compress(json.dumps({"data": parts[partition]}).encode()), {"Content-Encoding": "gzip"}
            )
        about = {"rowType": [column(*each) for each in result.columns]}
        about["partitionInfo"] = [{"rowCount": len(part)} for part in parts]
        return Reply(200, {"resultSetMetaData": about, "data": parts[0], "statementHandle": handle})
