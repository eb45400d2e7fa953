"""Databricks' Statement Execution and Files APIs."""

import base64
import json
import re
import secrets
from typing import Any, ClassVar

import engine
from engine import Result, parquet
from layouts import TABLE, Layouts
from sqlglot import exp
from web import PASSWORD, Api, Refused, Reply, Request, key, pages

TYPES = {
    "VARCHAR": "STRING",
    "BLOB": "BINARY",
    "TIMESTAMP": "TIMESTAMP_NTZ",
    "TIMESTAMP WITH TIME ZONE": "TIMESTAMP",
    "JSON": "VARIANT",
}
VOLUME = "/Volumes/shop/tailrace/staging/"
# The real limit is 25 MiB.
INLINE_ROWS = 100


class Engine(engine.Engine):
    dialect = "databricks"

    def __init__(self) -> None:
        super().__init__()
        self.volume: dict[str, bytes] | None = None
        self.layouts = Layouts(r" CLUSTER BY \(.*?\)(?= TBLPROPERTIES)", locks_names=False)
        self.have_timestamp_ntz: set[str] = set()

    def special(self, sql: str, db: Any) -> Result | None:
        if altered := re.fullmatch(rf"ALTER TABLE ({TABLE}) (?:CLUSTER BY NONE|(CLUSTER BY .*))", sql):
            self.layouts.set(altered[1], altered[2] or "")
            return Result()
        if described := re.fullmatch(rf"DESCRIBE DETAIL ({TABLE})", sql):
            columns = json.dumps(self.layouts.columns(described[1]))
            return Result([("format", "VARCHAR"), ("clusteringColumns", "VARCHAR")], [["delta", columns]])
        if changed := re.match(rf"(?:CREATE|ALTER) TABLE ({TABLE}) .*(?:TIMESTAMP_NTZ|timestampNtz)", sql):
            if " ADD COLUMN " in sql and changed[1] not in self.have_timestamp_ntz:
                raise Refused("[DELTA_FEATURES_REQUIRE_MANUAL_ENABLEMENT] Your table schema requires timestampNtz")
            self.have_timestamp_ntz.add(changed[1])
        if re.fullmatch(rf"ALTER TABLE {TABLE} SET TBLPROPERTIES .*|OPTIMIZE {TABLE} FULL", sql):
            return Result()
        if sql == "CREATE VOLUME IF NOT EXISTS `tailrace`.`staging`":
            self.volume = {} if self.volume is None else self.volume
            return Result()
        if copy := re.fullmatch(r"COPY INTO (\S+) FROM '(.+)' FILEFORMAT = PARQUET PATTERN = '(.+)\*'", sql):
            files = [parquet(file) for path, file in list(self.volume.items()) if path.startswith(copy[2] + copy[3])]
            return self.insert(self.table(copy[1]), files)
        if overwrite := re.fullmatch(r"INSERT OVERWRITE TABLE (\S+) (.*)", sql, re.DOTALL):
            return self.atomically([f"DELETE FROM {overwrite[1]}", f"INSERT INTO {overwrite[1]} {overwrite[2]}"])
        return None

    def adapt(self, node: exp.Expression) -> exp.Expression:
        if isinstance(node, exp.DataType) and node.is_type("variant"):
            return engine.sql_type("JSON")
        if isinstance(node, exp.TryCast):
            return exp.Cast(this=node.this, to=node.to)
        return exp.Literal.string("UTC") if isinstance(node, exp.CurrentTimezone) else node


def type_text(kind: str) -> str:
    return f"ARRAY<{type_text(kind[:-2])}>" if kind.endswith("[]") else TYPES.get(kind, kind)


def wire(kind: str, value: str) -> str:
    if kind.startswith("TIMESTAMP"):
        return value.removesuffix("+00").replace(" ", "T")[:23] + ("Z" if "ZONE" in kind else "")
    return base64.b64encode(bytes.fromhex(value)).decode() if kind == "BLOB" else value


class Databricks(Api):
    texts: ClassVar = {
        "no table": "[TABLE_OR_VIEW_NOT_FOUND] The table or view cannot be found.",
        "no schema": "[SCHEMA_NOT_FOUND] The schema cannot be found.",
        "denied": "[INSUFFICIENT_PERMISSIONS] Insufficient privileges: User does not have SELECT on Table.",
        "busy": "[DELTA_CONCURRENT_APPEND] Files were added to the root of the table by a concurrent update.",
    }

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine, self.linked = Engine(), set()

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        spec = {"host": self.url, "warehouseId": "abc", "catalog": "shop", "clientId": "loader"}
        return spec | {"clientSecretFrom": key("login")}, {"login": PASSWORD}

    def handle(self, request: Request) -> Reply:
        if request.path == "/oidc/v1/token":
            return self.client_credentials(request, scope="all-apis")
        if link := request.match("GET", r"/link/(.+)/(\d+)"):
            assert "authorization" not in request.headers
            if request.headers["x-amz-server-side-encryption-customer-key"] != link[1]:
                return Reply(400, b"InvalidRequest: The object was stored using a form of Server Side Encryption")
            return Reply(200, pages(self.results[link[1]].map(wire))[int(link[2])])
        self.expect_token(request)
        if found := request.match(request.method, "/api/2.0/fs/(files|directories)(/.+)"):
            return self.file(request, *found.groups())
        if found := request.match("GET", r"/api/2.0/sql/statements/(\w+)(?:/result/chunks/(\d+))?"):
            return Reply(200, self.chunk(found[1], int(found[2])) if found[2] else self.status(found[1]))
        name, body = secrets.token_hex(8), request.json()
        self.once(name, lambda: self.engine.run(body["statement"]))
        self.linked |= {name} if body["disposition"] == "EXTERNAL_LINKS" else set()
        return Reply(200, self.status(name))

    def file(self, request: Request, kind: str, path: str) -> Reply:
        volume = self.engine.volume
        if volume is None or not path.startswith(VOLUME):
            return Reply(404, {"error_code": "NOT_FOUND"})
        if request.method == "GET":
            names = [{"name": name.rsplit("/", 1)[1]} for name in list(volume) if name.startswith(f"{path}/")]
            return Reply(200, {"contents": names}) if names else Reply(404, {"error_code": "NOT_FOUND"})
        if request.method == "PUT":
            volume[path] = request.body
        elif kind == "files":
            volume.pop(path, None)
        return Reply(204)

    def status(self, name: str) -> dict[str, Any]:
        result = self.results[name]
        if self.is_slow():
            return {"statement_id": name, "status": {"state": "PENDING"}}
        if isinstance(result, Result) and len(result.rows) > INLINE_ROWS and name not in self.linked:
            result = Refused("Inline byte limit exceeded. Please use disposition=EXTERNAL_LINKS")
        if isinstance(result, Refused):
            error = {"error_code": "BAD_REQUEST", "message": self.text_of(result)}
            return {"statement_id": name, "status": {"state": "FAILED", "error": error}}
        columns = [{"name": column, "type_text": type_text(kind)} for column, kind in result.columns]
        is_truncated = name in self.linked and "truncates results" in self.engine.quirks
        if is_truncated:
            del result.rows[INLINE_ROWS:]
        manifest = {"schema": {"columns": columns}, "truncated": is_truncated}
        about = {"statement_id": name, "status": {"state": "SUCCEEDED"}, "manifest": manifest}
        return about | {"result": self.chunk(name, 0)}

    def chunk(self, name: str, number: int) -> dict[str, Any]:
        parts = pages(self.results[name].map(wire))
        rest = {"next_chunk_index": number + 1} if number + 1 < len(parts) else {}
        if name in self.linked:
            headers = {"x-amz-server-side-encryption-customer-key": name}
            link = {"external_link": f"{self.url}/link/{name}/{number}", "http_headers": headers}
            return {"external_links": [link | rest]}
        return rest | ({"data_array": parts[number]} if parts[number] else {})
