"""A vendor's SQL, parsed in its dialect by sqlglot and run by DuckDB."""

import base64
import email.utils
import functools
import hmac
import io
import re
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow
import pyarrow.fs
import pyarrow.parquet
import sqlglot
from layouts import Layouts
from script import Scripted
from sqlglot import exp
from values import for_postgres
from web import Refused


@dataclass
class Result:
    """With DuckDB's names for the types, and values as its text. Bytes are in hex, and lists in JSON."""

    columns: list[tuple[str, str]] = field(default_factory=list)
    rows: list[list[str | None]] = field(default_factory=list)

    def map(self, convert: Callable[[str, str], Any]) -> list[list[Any]]:
        types = [sql_type for _, sql_type in self.columns]
        return [[value and convert(kind, value) for kind, value in zip(types, row, strict=True)] for row in self.rows]


def decimal(sql_type: str) -> tuple[int, int] | None:
    if sql_type == "HUGEINT":
        return 38, 0
    found = re.fullmatch(r"DECIMAL\((\d+),(\d+)\)", sql_type)
    return found and (int(found[1]), int(found[2]))


class Engine(Scripted):
    """A vendor overrides `special` for statements that are its own, and `adapt` for what sqlglot does not translate."""

    dialect: str
    layouts: Layouts | None = None

    def __init__(self) -> None:
        super().__init__()
        self.db = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
        self.db.execute("SET GLOBAL TimeZone = 'UTC'")
        self.lock = threading.RLock()
        self.store: dict[str, str] = {}

    def use(self, store: dict[str, str]) -> None:
        self.store = store

    def special(self, sql: str, db: Any) -> Result | None:
        return None

    def adapt(self, node: exp.Expression) -> exp.Expression:
        return node

    def translate(self, sql: str) -> str:
        tree = sqlglot.parse_one(sql, read=self.dialect)
        if isinstance(tree, exp.Command):
            raise Refused(f"Not understood: {sql}")
        for node in reversed(list(tree.walk())):
            if (adapted := self.adapt(node)) is not node:
                node.replace(adapted)
        return tree.sql("duckdb", unsupported_level=sqlglot.ErrorLevel.IGNORE)

    def run(self, sql: str, db: Any = None) -> Result:
        with self.lock:
            self.admit(sql)
            try:
                plain = self.layouts.without_clause(sql) if self.layouts else sql
                result = self.special(plain.strip(), db or self.db) or self.native(self.translate(plain), db)
            except (duckdb.Error, sqlglot.errors.SqlglotError) as error:
                raise refusal(str(error)) from error
            if self.layouts:
                self.layouts.follow(sql)
            return Result(result.columns) if self.is_hidden(sql) else result

    def atomically(self, statements: list[str]) -> Result:
        with self.lock, self.db.cursor() as db, self.layouts.transaction() if self.layouts else nullcontext():
            db.execute("BEGIN")
            for statement in statements:
                self.run(statement, db)
            db.execute("COMMIT")
        return Result()

    def split(self, script: str) -> list[str]:
        ends = [
            token.start for token in sqlglot.tokenize(script, read=self.dialect) if token.token_type.name == "SEMICOLON"
        ]
        parts = (script[start + 1 : end].strip() for start, end in zip([-1, *ends], [*ends, len(script)], strict=True))
        return [part for part in parts if part]

    def native(self, sql: str, db: Any = None) -> Result:
        with self.lock:
            relation = (db or self.db).sql(sql)
            if relation is None:
                return Result()
            types = [str(sql_type) for sql_type in relation.types]
            texts = (as_text(f"#{at}", kind) for at, kind in enumerate(types, 1))
            rows = relation.project(", ".join(texts)).fetchall()
            return Result(list(zip(relation.columns, types, strict=True)), [list(row) for row in rows])

    def table(self, name: str) -> str:
        return self.translate(f"SELECT 1 FROM {name}").removeprefix("SELECT 1 FROM ")

    def insert(self, table: str, rows: list[pyarrow.Table], how: str = "BY NAME") -> Result:
        with self.lock:
            for part in [] if "loses rows" in self.quirks else rows:
                self.db.register("incoming", part)
                self.db.execute(f"INSERT INTO {table} {how} SELECT * FROM incoming")
        return Result()

    def files(self, prefix: str) -> list[pyarrow.Table]:
        """The Parquet files whose paths in the store start so. The bucket comes first."""
        if self.store["cloud"] == "Azure":
            container, start = prefix.split("/", 1)
            listing = self.azure(container, comp="list", prefix=start, restype="container").decode()
            return [parquet(self.azure(f"{container}/{name}")) for name in re.findall("<Name>(.*?)</Name>", listing)]
        store = s3(self.store["address"], self.store["key"])
        listed = store.get_file_info(pyarrow.fs.FileSelector(prefix.rsplit("/", 1)[0], allow_not_found=True))
        return [parquet(store.open_input_stream(file.path).read()) for file in listed if file.path.startswith(prefix)]

    def azure(self, path: str, **query: str) -> bytes:
        """Azurite is older than pyarrow's client."""
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = [f"{name}:{value}" for name, value in headers.items()]
        lines += [f"/dummy/dummy/{path}", *(f"{name}:{value}" for name, value in query.items())]
        signed = hmac.digest(
            base64.b64decode(self.store["key"]), ("GET" + "\n" * 12 + "\n".join(lines)).encode(), "sha256"
        )
        headers["authorization"] = f"SharedKey dummy:{base64.b64encode(signed).decode()}"
        url = f"http://{self.store['address']}/dummy/{path}?{urllib.parse.urlencode(query)}"
        return urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read()

    def tables(self, schema: str) -> list[str]:
        listed = self.native(f"SELECT table_name FROM duckdb_tables() WHERE lower(schema_name) = lower('{schema}')")
        return [row[0] for row in listed.rows]

    def layout(self, schema: str, table: str) -> str:
        return self.layouts.of(f"{schema}.{table}")

    def has(self, schema: str, table: str | None = None) -> bool:
        if table is not None:
            return table in self.tables(schema)
        return bool(self.native(f"FROM duckdb_schemas() WHERE schema_name = '{schema}'").rows)

    def everything(self, schema: str, table: str) -> Result:
        return self.native(f'SELECT * FROM "{schema}"."{table}"')

    def read(self, schema: str, table: str) -> dict[str, Any]:
        result = self.everything(schema, table)
        rows = result.map(for_postgres)
        return {"columns": [name for name, _ in result.columns], "rows": rows}


def as_text(value: str, kind: str) -> str:
    if kind.endswith("[]"):
        return f"to_json({value}::VARCHAR[])::VARCHAR"
    return f"hex({value})" if kind == "BLOB" else f"{value}::VARCHAR"


def refusal(message: str) -> Refused:
    if not re.search(r"(Table|Schema) with name .* does not exist", message, re.IGNORECASE):
        return Refused(message)
    return Refused(
        message, "no schema" if re.search("schema .* does not exist", message, re.IGNORECASE) else "no table"
    )


@functools.cache
def s3(address: str, key: str) -> pyarrow.fs.S3FileSystem:
    login = {"access_key": "dummy", "secret_key": key, "region": "us-east-1"}
    return pyarrow.fs.S3FileSystem(endpoint_override=address, scheme="http", **login)


def parquet(file: bytes) -> pyarrow.Table:
    return pyarrow.parquet.ParquetFile(io.BytesIO(file)).read()


def sql_type(name: str) -> exp.DataType:
    return exp.DataType.build(name, dialect="duckdb")
