"""ClickHouse's HTTP interface in front of the real engine, which chdb embeds."""

import itertools
import json
import re
import tempfile
import threading
from types import SimpleNamespace
from typing import Any, ClassVar

from chdb.session import Session
from script import Scripted
from values import for_postgres, is_list
from web import PASSWORD, Api, Refused, Reply, Request, key

NOT_SETTINGS = {"query", "query_id", "default_format", "wait_end_of_query"}
# The server's limits are 50 GB.
DEFAULTS = {"max_table_size_to_drop": "1", "max_partition_size_to_drop": "1"}
CODES = {"denied": "497", "busy": "517"}


class Engine(Scripted):
    def __init__(self) -> None:
        super().__init__()
        self.session, self.lock = Session("clickhouse"), threading.RLock()
        self.settings: dict[str, str] = {}
        self.session.query("SET max_threads = 1, output_format_json_quote_denormals = 1")

    def query(self, sql: str, form: str, settings: dict[str, str]) -> bytes:
        with self.lock:
            self.admit(sql)
            if self.is_hidden(sql):
                sql += " AND 0"
            if " FROM INFILE " in sql and "loses rows" in self.quirks:
                return b""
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

    def layout(self, schema: str, table: str) -> str:
        keys = f"SELECT partition_key, sorting_key FROM system.tables WHERE database = '{schema}' AND name = '{table}'"
        return "PARTITION BY {} ORDER BY {}".format(*self.run(keys).rows[0])

    def read(self, schema: str, table: str) -> dict[str, Any]:
        """A String holds both text and bytes, and only bytes are not UTF-8."""
        described = [row[:2] for row in self.run(f"DESCRIBE `{schema}`.`{table}`").rows if row[0] != "__gone"]
        as_bytes = "if(isValidUTF8(`{0}`), `{0}`, concat('\\\\x', hex(`{0}`)))"
        as_json = "toJSONString(CAST(`{}` AS Array(Nullable(String))))"
        forms = (as_json if is_list(kind) else as_bytes if "String" in kind else "`{}`" for _, kind in described)
        values = ", ".join(form.format(name) for form, (name, _) in zip(forms, described, strict=True))
        rows = self.run(f"SELECT {values} FROM `{schema}`.`{table}`").rows
        return {
            "columns": [name for name, _ in described],
            "rows": [
                [value and for_postgres(kind, value) for (_, kind), value in zip(described, row, strict=True)]
                for row in rows
            ],
        }


class ClickHouse(Api):
    throttled = Reply(500, b"Code: 202. (TOO_MANY_SIMULTANEOUS_QUERIES)", {"X-ClickHouse-Exception-Code": "202"})
    texts: ClassVar = {
        "denied": "Code: 497. Not enough privileges. (ACCESS_DENIED)",
        "busy": "Code: 517. Looks like this replica doesn't catch up with latest ALTER query. (CANNOT_ASSIGN_ALTER)",
    }

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine, self.servers = Engine(), itertools.cycle([b"one", b"other"])

    def target(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"url": self.url, "user": "loader", "passwordFrom": key("login")}, {"login": PASSWORD}

    def handle(self, request: Request) -> Reply:
        if (request.headers["x-clickhouse-user"], request.headers["x-clickhouse-key"]) != ("loader", PASSWORD):
            return Reply(403, b"Code: 516. Authentication failed", {"X-ClickHouse-Exception-Code": "516"})
        settings = DEFAULTS | {name: value for name, value in request.query.items() if name not in NOT_SETTINGS}
        try:
            if "query" not in request.query:
                return self.statement(
                    request.body.decode(), request.query.get("default_format", "TabSeparated"), settings
                )
            with tempfile.NamedTemporaryFile(dir=".") as file:
                file.write(request.body)
                file.flush()
                insert = request.query["query"].replace(" FORMAT ", f" FROM INFILE '{file.name}' FORMAT ")
                return Reply(200, self.engine.query(insert, "TabSeparated", settings))
        except Refused as refused:
            code = CODES.get(refused.kind, "36")
            return Reply(500, self.text_of(refused).encode(), {"X-ClickHouse-Exception-Code": code})
        except RuntimeError as error:
            code = re.search(r"Code: (\d+)", str(error))
            return Reply(500, str(error).encode(), {"X-ClickHouse-Exception-Code": code[1] if code else "1001"})

    def statement(self, sql: str, form: str, settings: dict[str, str]) -> Reply:
        """The quirk "balancer" puts two servers behind the address. "cloud" does too, but they share their tables."""
        quirks = self.engine.quirks
        if sql == "SELECT serverUUID()" and ("balancer" in quirks or "cloud" in quirks):
            return Reply(200, next(self.servers))
        if "cloud" in quirks:
            if "cloud_mode" in sql:
                return Reply(200, b"1\n")
            if sql.startswith("ALTER") and settings.get("alter_sync") != "2":
                raise Refused("", "busy")
            if sql.startswith("KILL QUERY ON CLUSTER default"):
                self.engine.admit(sql)
                return Reply(200)
        return Reply(200, self.engine.query(sql, form, settings))
