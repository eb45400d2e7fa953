"""ClickHouse's HTTP interface in front of the real engine, which chdb embeds."""

import json
import re
import tempfile
import threading
from types import SimpleNamespace
from typing import Any

from chdb.session import Session
from web import PASSWORD, Api, Reply, Request, key

NOT_SETTINGS = {"query", "query_id", "default_format", "wait_end_of_query"}


class Engine:
    def __init__(self) -> None:
        self.session, self.lock, self.statements = Session("clickhouse"), threading.RLock(), 0
        self.refuses: list[str] = []
        self.settings: dict[str, str] = {}
        self.session.query("SET max_threads = 1, output_format_json_quote_denormals = 1")

    def query(self, sql: str, form: str, settings: dict[str, str]) -> bytes:
        with self.lock:
            self.statements += 1
            if self.refuses and all(word.lower() in sql.lower() for word in self.refuses):
                raise RuntimeError("Code: 36. The stand-in was told to refuse this")
            if settings != self.settings:
                values = dict.fromkeys(self.settings, "DEFAULT") | settings
                self.session.query("SET " + ", ".join(f"{name} = {value}" for name, value in values.items()))
                self.settings = settings
            return self.session.query(sql, form).bytes()

    def run(self, sql: str) -> SimpleNamespace:
        lines = self.query(sql, "JSONCompactStringsEachRow", self.settings | {"final": "1"}).splitlines()
        return SimpleNamespace(
            rows=[[None if value == "ᴺᵁᴸᴸ" else value for value in json.loads(line)] for line in lines]
        )

    def tables(self, schema: str) -> list[str]:
        return [row[0] for row in self.run(f"SELECT name FROM system.tables WHERE database = '{schema}'").rows]

    def read(self, schema: str, table: str) -> dict[str, Any]:
        """A String holds both text and bytes, and only bytes are not UTF-8."""
        described = [row[:2] for row in self.run(f"DESCRIBE `{schema}`.`{table}`").rows if row[0] != "__gone"]
        as_bytes = "if(isValidUTF8(`{0}`), `{0}`, concat('\\\\x', hex(`{0}`)))"
        values = ", ".join((as_bytes if "String" in kind else "`{}`").format(name) for name, kind in described)
        return {
            "columns": [name for name, _ in described],
            "rows": self.run(f"SELECT {values} FROM `{schema}`.`{table}`").rows,
        }


class ClickHouse(Api):
    throttled = Reply(500, b"Code: 202. (TOO_MANY_SIMULTANEOUS_QUERIES)", {"X-ClickHouse-Exception-Code": "202"})

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine = Engine()

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"url": self.url, "user": "loader", "passwordFrom": key("login")}, {"login": PASSWORD}

    def handle(self, request: Request) -> Reply:
        if (request.headers["x-clickhouse-user"], request.headers["x-clickhouse-key"]) != ("loader", PASSWORD):
            return Reply(403, b"Code: 516. Authentication failed", {"X-ClickHouse-Exception-Code": "516"})
        settings = {name: value for name, value in request.query.items() if name not in NOT_SETTINGS}
        try:
            if "query" not in request.query:
                form = request.query.get("default_format", "TabSeparated")
                return Reply(200, self.engine.query(request.body.decode(), form, settings))
            with tempfile.NamedTemporaryFile(dir=".") as file:
                file.write(request.body)
                file.flush()
                insert = request.query["query"].replace(" FORMAT ", f" FROM INFILE '{file.name}' FORMAT ")
                return Reply(200, self.engine.query(insert, "TabSeparated", settings))
        except RuntimeError as error:
            code = re.search(r"Code: (\d+)", str(error))
            return Reply(500, str(error).encode(), {"X-ClickHouse-Exception-Code": code[1] if code else "1001"})
