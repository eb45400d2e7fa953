"""Reads lakes with programs that know nothing of Tailrace. Takes a request a line, and answers each with a line."""

import glob
import json
import os
import pathlib
import sys
import tempfile
import traceback
import warnings
from typing import Any

import boto3
import deltalake
import duckdb
import pyarrow
import pyarrow.parquet
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.table import CommitTableResponse, StaticTable, Table
from pyiceberg.table.update import update_table_metadata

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

    def form(value: str, kind: str) -> str:
        if not kind.endswith("[]"):
            return forms.get(kind, "{}::text").format(value)
        element = rf"""coalesce('"' || regexp_replace({form("e", kind[:-2])}, '["\\]', '\\\0', 'g') || '"', 'NULL')"""
        return f"'{{' || array_to_string(list_transform({value}, lambda e: {element}), ',') || '}}'"

    values = [form(quoted(name), str(kind)) for name, kind in zip(relation.columns, relation.types, strict=True)]
    return {"columns": relation.columns, "rows": sorted(relation.select(", ".join(values)).fetchall(), key=repr)}


def agreed(*relations: duckdb.DuckDBPyRelation) -> dict:
    first, *others = map(as_text, relations)
    assert all(other == first for other in others), f"the readers disagree: {[first, *others]}"[:3000]
    return first


def as_stored(values: pyarrow.ChunkedArray) -> list:
    """Dates and timestamps as the numbers that Iceberg's transforms take."""
    if pyarrow.types.is_temporal(values.type):
        values = values.cast(f"int{values.type.bit_width}")
    return [getattr(value, "bytes", value) for value in values.to_pylist()]


def is_sorted(file: str, column: str) -> bool:
    values = pyarrow.parquet.read_table(file)[column].to_pylist()
    return values == sorted(values, key=lambda value: (value is not None, value))


class FolderCatalog(NoopCatalog):
    """Commits to a table on disk that has no catalog."""

    def commit_table(self, table: Table, requirements: tuple, updates: tuple) -> CommitTableResponse:
        hint = pathlib.Path(table.location().removeprefix("file://"), "metadata/version-hint.text")
        number, metadata = int(hint.read_text()) + 1, update_table_metadata(table.metadata, updates)
        file = hint.with_name(f"v{number}.metadata.json")
        file.write_text(metadata.model_dump_json())
        hint.write_text(str(number))
        return CommitTableResponse(metadata=metadata, metadata_location=str(file))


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

    def writable_iceberg_table(self, table: str) -> Table:
        found = self.iceberg_table("public", table)
        return Table(("public", table), found.metadata, found.metadata_location, found.io, FolderCatalog("folder"))

    def delta_table(self, schema: str, table: str) -> Any:
        return deltalake.DeltaTable(self.folder(schema, table), storage_options=self.delta_options)

    def iceberg(self, schema: str, table: str) -> dict:
        found = self.iceberg_table(schema, table)
        path = found.metadata_location if self.catalog else self.folder(schema, table)
        return agreed(db.sql(f"FROM iceberg_scan('{path}')"), db.from_arrow(found.scan().to_arrow()))

    def delta(self, schema: str, table: str) -> dict:
        """Leaves out the columns that only name a partition."""
        found = self.delta_table(schema, table)
        rows = deltalake.QueryBuilder().register("t", found).execute("SELECT * FROM t")
        names = [quoted(field.name) for field in found.schema().fields if "tailrace.partitionBy" not in field.metadata]
        scans = [db.sql(f"FROM delta_scan('{self.folder(schema, table)}')"), db.from_arrow(pyarrow.table(rows))]
        return agreed(*(scan.select(", ".join(names)) for scan in scans))

    def drop_columns_from_files(self, table: str, columns: list[str]) -> None:
        """Each file is padded before its footer, so that it keeps the size that its manifest has."""
        for name in self.iceberg_files(table):
            path, written = pathlib.Path(name.removeprefix("file://")), pyarrow.BufferOutputStream()
            rows = pyarrow.parquet.ParquetFile(path).read().drop_columns(columns)
            pyarrow.parquet.write_table(rows, written, compression="zstd", write_statistics=False, store_schema=False)
            content = written.getvalue().to_pybytes()
            footer = -8 - int.from_bytes(content[-8:-4], "little")
            path.write_bytes(content[:footer] + bytes(path.stat().st_size - len(content)) + content[footer:])

    def iceberg_files(self, table: str, row_filter: str = "true") -> list[str]:
        """The files that a query reads. pyiceberg must compute each file's partition for every row in it."""
        found = self.iceberg_table("public", table)
        files = [task.file for task in found.scan(row_filter).plan_files()]
        for file in files:
            rows = pyarrow.parquet.read_table(file.file_path.removeprefix("file://"))
            for index, field in enumerate(found.spec().fields):
                source = found.schema().find_field(field.source_id)
                transform = field.transform.transform(source.field_type)
                ids = [int(column.metadata[b"PARQUET:field_id"]) for column in rows.schema]
                partitions = {transform(value) for value in as_stored(rows.column(ids.index(source.field_id)))}
                stated = file.partition[index]
                assert partitions == {getattr(stated, "bytes", stated)}, f"{field}: {partitions} in {file.partition}"
        return [file.file_path.removeprefix("file://") for file in files]

    def delta_files(self, table: str) -> list[str]:
        return [url.removeprefix("file://") for url in self.delta_table("public", table).file_uris()]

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
