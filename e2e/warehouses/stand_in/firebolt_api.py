"""Firebolt's HTTP API. Its SQL is close to PostgreSQL's."""

import json
import re
import secrets
from typing import Any, ClassVar

import engine
from engine import Result
from sqlglot import exp
from web import PASSWORD, Api, Refused, Reply, Request, key, pages

TYPES = {"VARCHAR": "text", "BLOB": "bytea", "TIMESTAMP WITH TIME ZONE": "timestamptz", "FLOAT": "real"}


def marked(name: str) -> str:
    """DuckDB takes names that differ in case for one, and Firebolt does not."""
    return re.sub("[A-Z]", r"^\g<0>", name)


def type_name(kind: str) -> str:
    return f"array({type_name(kind[:-2])}) null" if kind.endswith("[]") else f"{TYPES.get(kind, kind.lower())} null"


def wire(kind: str, value: str) -> Any:
    if kind.endswith("[]"):
        return json.loads(value)
    return "\\x" + value.lower() if kind == "BLOB" else value


class Engine(engine.Engine):
    dialect = "postgres"

    def special(self, sql: str, db: Any) -> Result | None:
        files = r"READ_PARQUET\(LOCATION => 'files', PATTERN => '(.+)\*'\)"
        if load := re.fullmatch(rf"INSERT INTO (\S+) \((.*)\) SELECT \2 FROM {files}", sql):
            return self.insert(self.table(load[1]), self.files(f"lake/staging/{load[3]}"))
        return None

    def adapt(self, node: exp.Expression) -> exp.Expression:
        if isinstance(node, exp.Identifier) and node.quoted:
            node.set("this", marked(node.name))
        return exp.Unhex(this=node.this) if isinstance(node, exp.Decode) else node

    def tables(self, schema: str) -> list[str]:
        return [name.removeprefix(f"{schema}_") for name in super().tables("main") if name.startswith(f"{schema}_")]

    def read(self, schema: str, table: str) -> dict[str, Any]:
        found = super().read("main", marked(table if schema == "public" else f"{schema}_{table}"))
        return found | {"columns": [name.replace("^", "") for name in found["columns"]]}


class Firebolt(Api):
    texts: ClassVar = {
        "no table": "relation does not exist or not authorized",
        "denied": "relation does not exist or not authorized",
        "busy": "Detected 1 conflicts with other transactions",
    }

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine, self.transactions = Engine(), {}

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        spec = {"accountName": "shop", "engineName": "loading", "database": "shop", "location": "files"}
        spec |= {"clientId": "loader", "clientSecretFrom": key("login"), "endpoint": self.url, "authEndpoint": self.url}
        return spec, {"login": PASSWORD}

    def handle(self, request: Request) -> Reply:
        if request.path == "/oauth/token":
            return self.client_credentials(request, audience="https://api.firebolt.io")
        self.expect_token(request)
        sql, host = request.body.decode(), f"127.0.0.1:{self.port}"
        if request.path == "/web/v3/account/shop/engineUrl":
            return Reply(200, {"engineUrl": f"{host}/system?account_id=1"})
        if sql == 'USE DATABASE "shop"':
            return Reply(200, headers={"Firebolt-Update-Parameters": "database=shop"})
        if sql == 'USE ENGINE "loading"':
            return Reply(200, headers={"Firebolt-Update-Endpoint": f"{host}/engine?engine=loading"})
        assert request.path == "/engine" and {"database": "shop", "engine": "loading"}.items() <= request.query.items()
        try:
            return self.statement(sql, request.query)
        except Refused as refused:
            return Reply(409 if refused.kind == "busy" else 400, {"errors": [{"description": self.text_of(refused)}]})

    def statement(self, sql: str, parameters: dict[str, str]) -> Reply:
        if sql == "BEGIN TRANSACTION":
            # Its statements all run at its commit.
            self.transactions[name := secrets.token_hex(8)] = []
            return Reply(200, headers={"Firebolt-Update-Parameters": f"transaction_id={name}"})
        if (name := parameters.get("transaction_id")) is not None:
            if sql not in ("COMMIT", "ROLLBACK"):
                self.transactions[name].append(sql)
                return Reply(200)
            statements = self.transactions.pop(name, [])
            self.engine.atomically(statements if sql == "COMMIT" else [])
            return Reply(200, headers={"Firebolt-Remove-Parameters": "transaction_id"})
        result = self.engine.run(sql)
        if parameters["output_format"] != "JSONLines_Compact":
            return Reply(200)
        columns = [{"name": name.replace("^", ""), "type": type_name(kind)} for name, kind in result.columns]
        rows = result.map(wire)
        data = [{"message_type": "DATA", "data": page} for page in pages(rows)]
        messages = [
            {"message_type": "START", "result_columns": columns},
            *data,
            {"message_type": "FINISH_SUCCESSFULLY"},
        ]
        return Reply(200, "".join(json.dumps(message) + "\n" for message in messages).encode())
