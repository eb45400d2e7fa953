"""BigQuery's REST API, with Google's token service."""

import base64
import datetime
import json
import re
import secrets
from collections.abc import Callable
from typing import Any, ClassVar

import engine
from engine import Result, parquet, sql_type
from layouts import Layouts
from sqlglot import exp
from web import Api, Identity, Refused, Reply, Request, key, pages

TYPES = {"BOOLEAN": "BOOLEAN", "BIGINT": "INTEGER", "INTEGER": "INTEGER", "HUGEINT": "INTEGER", "DOUBLE": "FLOAT"}
TYPES |= {"DATE": "DATE", "TIME": "TIME", "TIMESTAMP": "DATETIME", "TIMESTAMP WITH TIME ZONE": "TIMESTAMP"}
TYPES |= {"BLOB": "BYTES", "DECIMAL(38,9)": "NUMERIC", "DECIMAL(38,10)": "BIGNUMERIC", "JSON": "JSON"}
JOBS = "/bigquery/v2/projects/shop"
REASONS = {"no table": "notFound", "no schema": "accessDenied", "denied": "accessDenied"}


class Engine(engine.Engine):
    dialect = "bigquery"

    def __init__(self) -> None:
        super().__init__()
        self.layouts = Layouts(r"(?<=\)) (?:PARTITION|CLUSTER) BY .*$", locks_names=True)

    def special(self, sql: str, db: Any) -> Result | None:
        if listing := re.fullmatch(r"SELECT table_name AS name FROM `(\w+)`\.INFORMATION_SCHEMA\.TABLES", sql):
            return Result([("name", "VARCHAR")], [[name] for name in self.tables(listing[1])])
        return None

    def adapt(self, node: exp.Expression) -> exp.Expression:
        # DuckDB has only half of BIGNUMERIC's digits.
        if isinstance(node, exp.DataType) and node.is_type("decimal", "bigdecimal"):
            return sql_type("DECIMAL(38, 9)" if node.is_type("decimal") else "DECIMAL(38, 10)")
        return node


def field(name: str, kind: str) -> dict[str, str]:
    mode = "REPEATED" if kind.endswith("[]") else "NULLABLE"
    return {"name": name, "type": TYPES.get(kind.removesuffix("[]"), "STRING"), "mode": mode}


def wire(kind: str, value: str) -> str:
    if kind == "TIMESTAMP WITH TIME ZONE":
        since = datetime.datetime.fromisoformat(value.removesuffix("+00")) - datetime.datetime(1970, 1, 1)
        return str(since // datetime.timedelta(microseconds=1))
    if kind == "BLOB":
        return base64.b64encode(bytes.fromhex(value)).decode()
    return value.replace(" ", "T") if kind == "TIMESTAMP" else value


class BigQuery(Api):
    throttled = Reply(403, {"error": {"message": "Exceeded rate limits", "errors": [{"reason": "rateLimitExceeded"}]}})
    texts: ClassVar = {
        "no table": "Not found: Table was not found in location EU",
        "no schema": "Access Denied: Permission bigquery.tables.create denied on dataset (or it may not exist).",
        "denied": "Access Denied: User does not have permission to query table, or perhaps it does not exist.",
        "busy": "Exceeded rate limits: too many table update operations for this table.",
    }

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine, self.identity, self.uploads = Engine(), Identity(), {}

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        account = {
            "client_email": "loader@shop.test",
            "private_key": self.identity.pem,
            "token_uri": f"{self.url}/token",
        }
        spec = {"project": "shop", "location": "EU", "keyFrom": key("login"), "endpoint": self.url}
        return spec, {"login": json.dumps(account)}

    def handle(self, request: Request) -> Reply:
        if request.path == "/token":
            is_signed = self.identity.has_signed(
                request.form()["assertion"], iss="loader@shop.test", aud=f"{self.url}/token"
            )
            return self.issue_token() if is_signed else Reply(400, {"error": "invalid_grant"})
        self.expect_token(request)
        return self.authorized(request)

    def authorized(self, request: Request) -> Reply:
        if request.match("POST", f"{JOBS}/jobs"):
            return self.start(request.json(), lambda: self.query(request.json()["configuration"]["query"]["query"]))
        if request.match("POST", f"/upload{JOBS}/jobs") and request.query["uploadType"] == "resumable":
            self.uploads[upload := secrets.token_hex(8)] = request.json()
            return Reply(200, headers={"Location": f"{self.url}{request.target}&upload_id={upload}"})
        if request.match("PUT", f"/upload{JOBS}/jobs"):
            job = self.uploads[request.query["upload_id"]]
            table = '"{datasetId}"."{tableId}"'.format(**job["configuration"]["load"]["destinationTable"])
            return self.start(job, lambda: self.load(table, request.body))
        if found := request.match("GET", f"{JOBS}/datasets/([^/]+)(?:/tables/(.+))?"):
            return self.describe(*found.groups())
        kind, job = request.match("GET", f"{JOBS}/(jobs|queries)/(.+)").groups()
        if job not in self.results or request.query["location"] != "EU":
            return Reply(404, {"error": {"message": f"Not found: Job {job}"}})
        return self.job(job) if kind == "jobs" else self.page(self.results[job], int(request.query.get("pageToken", 0)))

    def describe(self, dataset: str, table: str | None) -> Reply:
        if not self.engine.has(dataset) or table and self.engine.is_revoked(table):
            return Reply(403, {"error": {"message": "Access Denied: Permission denied (or it may not exist)."}})
        if not self.engine.has(dataset, table):
            return Reply(404, {"error": {"message": self.texts["no table"]}})
        return Reply(200, {"clustering": {"fields": self.engine.layouts.columns(f"{dataset}.{table}")}})

    def query(self, sql: str) -> Result:
        statements = self.engine.split(sql)
        if (statements[0], statements[-1]) == ("BEGIN TRANSACTION", "COMMIT TRANSACTION"):
            return self.engine.atomically(statements[1:-1])
        return self.engine.run(sql)

    def load(self, table: str, file: bytes) -> Result:
        self.engine.admit(f"-- A load job for {table}")
        return self.engine.insert(table, [parquet(file)])

    def start(self, job: dict[str, Any], work: Callable[[], Result]) -> Reply:
        if (name := job["jobReference"]["jobId"]) in self.results:
            return Reply(
                409, {"error": {"message": f"Already Exists: Job {name}", "errors": [{"reason": "duplicate"}]}}
            )
        self.once(name, work)
        return self.job(name)

    def job(self, name: str) -> Reply:
        status, result = {"state": "DONE"}, self.results[name]
        if isinstance(result, Refused):
            status["errorResult"] = {
                "reason": REASONS.get(result.kind, "invalidQuery"),
                "message": self.text_of(result),
            }
        return Reply(
            200, {"jobReference": {"jobId": name}, "status": {"state": "RUNNING"} if self.is_slow() else status}
        )

    def page(self, result: Result, number: int) -> Reply:
        parts = pages([{"f": [{"v": value} for value in row]} for row in result.map(wire)])
        page = {"schema": {"fields": [field(*column) for column in result.columns]}}
        page |= {"rows": parts[number]} if parts[number] else {}
        return Reply(200, page | ({"pageToken": str(number + 1)} if number + 1 < len(parts) else {}))
