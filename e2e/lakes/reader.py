"""Reads lakes with programs that know nothing of Tailrace. Takes a request a line, and answers each with a line."""

import glob
import json
import os
import sys
import tempfile
import traceback
import warnings
from typing import Any

import boto3
import deltalake
import duckdb
import pyarrow
from pyiceberg.catalog import load_catalog
from pyiceberg.table import StaticTable

# Native code prints too, as DuckDB does when a query is slow.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
warnings.simplefilter("ignore", DeprecationWarning)
db = duckdb.connect(config={"extension_directory": tempfile.mkdtemp(dir="."), "autoinstall_known_extensions": False})
for name in ["httpfs", "avro", "iceberg", "delta"]:
    [file] = glob.glob(
        f"{sys.prefix}/lib/*/site-packages/duckdb_extension_{name}/**/*.duckdb_extension", recursive=True
    )
    db.execute(f"INSTALL '{file}'; LOAD {name}")
db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'; SET threads = 1")
db.execute("SET enable_external_file_cache = false")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def as_text(relation: duckdb.DuckDBPyRelation) -> dict:
    """Every value in a form that PostgreSQL reads."""
    forms = {"BLOB": "'\\x' || hex({})", "DATE": "replace({}::text, '(BC)', 'BC')"}
    values = [
        forms.get(str(kind), "{}::text").format(quoted(name))
        for name, kind in zip(relation.columns, relation.types, strict=True)
    ]
    return {"columns": relation.columns, "rows": sorted(relation.select(", ".join(values)).fetchall(), key=repr)}


def agreed(*relations: duckdb.DuckDBPyRelation) -> dict:
    first, *others = map(as_text, relations)
    assert all(other == first for other in others), f"the readers disagree: {[first, *others]}"[:3000]
    return first


class Lake:
    def __init__(self, url: str, s3: list[str] | None = None, catalog: dict | None = None) -> None:
        self.url, self.s3, self.catalog = url.removeprefix("file://"), s3, catalog
        self.iceberg_options, self.delta_options = {}, None
        if s3:
            endpoint, user, key = s3
            db.execute(f"""CREATE OR REPLACE SECRET (TYPE s3, KEY_ID '{user}', SECRET '{key}', REGION 'us-east-1',
                           ENDPOINT '{endpoint.removeprefix("http://")}', URL_STYLE path, USE_SSL false)""")
            self.iceberg_options = {
                "s3.endpoint": endpoint,
                "client.access-key-id": user,
                "client.secret-access-key": key,
                "client.region": "us-east-1",
            }
            self.delta_options = {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": key,
                "AWS_REGION": "us-east-1",
                "AWS_ALLOW_HTTP": "true",
            }

    def aws(self, service: str) -> Any:
        endpoint, user, key = self.s3
        return boto3.client(
            service, "us-east-1", endpoint_url=endpoint, aws_access_key_id=user, aws_secret_access_key=key
        )

    def folder(self, schema: str, table: str) -> str:
        return f"{self.url}/{schema}/{table}"

    def iceberg_table(self, schema: str, table: str) -> Any:
        if self.catalog:
            return load_catalog("test", **self.catalog, **self.iceberg_options).load_table((schema, table))
        return StaticTable.from_metadata(self.folder(schema, table), self.iceberg_options)

    def delta_table(self, schema: str, table: str) -> Any:
        return deltalake.DeltaTable(self.folder(schema, table), storage_options=self.delta_options)

    def iceberg(self, schema: str, table: str) -> dict:
        found = self.iceberg_table(schema, table)
        path = found.metadata_location if self.catalog else self.folder(schema, table)
        return agreed(db.sql(f"FROM iceberg_scan('{path}')"), db.from_arrow(found.scan().to_arrow()))

    def delta(self, schema: str, table: str) -> dict:
        rows = deltalake.QueryBuilder().register("t", self.delta_table(schema, table)).execute("SELECT * FROM t")
        return agreed(db.sql(f"FROM delta_scan('{self.folder(schema, table)}')"), db.from_arrow(pyarrow.table(rows)))

    def parquet(self, schema: str, table: str) -> dict:
        return as_text(db.sql(f"FROM read_parquet('{self.folder(schema, table)}/*/*', union_by_name = true)"))

    def csv(self, schema: str, table: str) -> dict:
        options = """header = true, delim = ',', quote = '"', escape = '"', new_line = '\\n', all_varchar = true,
                     allow_quoted_nulls = false, union_by_name = true"""
        return as_text(db.sql(f"FROM read_csv('{self.folder(schema, table)}/*/*', {options})"))

    def jsonl(self, schema: str, table: str) -> dict:
        lines = db.sql(f"SELECT json::text FROM read_ndjson_objects('{self.folder(schema, table)}/*/*')").fetchall()
        rows = [json.loads(line, parse_int=str, parse_float=str) for (line,) in lines]
        columns = list({name: None for row in rows for name in row})
        return {
            "columns": columns,
            "rows": [[None if row.get(c) is None else str(row[c]) for c in columns] for row in rows],
        }


for line in sys.stdin:
    request = json.loads(line)
    try:
        scope = {**globals(), "lake": Lake(**request["lake"])}
        *statements, last = request["code"].strip().split("\n")
        for statement in statements:
            exec(statement.strip(), scope)  # noqa: S102 - the tests send it
        answer = {"Ok": eval(last.strip(), scope)}
    except Exception:  # noqa: BLE001 - the test is told
        answer = {"Err": traceback.format_exc()}
    print(json.dumps(answer, default=str), file=answers, flush=True)
