"""Reads Iceberg tables with Spark. Takes a request a line, and answers each with a line."""

import glob
import json
import os
import sys

from pyspark.sql import SparkSession

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
[runtime] = glob.glob(f"{sys.prefix}/lib/*/site-packages/**/iceberg-spark-runtime-3.5_2.12*.jar", recursive=True)
settings = {
    "spark.driver.extraClassPath": runtime,
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.catalog.default_iceberg": "org.apache.iceberg.spark.SparkCatalog",
    "spark.sql.catalog.default_iceberg.type": "hadoop",
    "spark.sql.catalog.default_iceberg.warehouse": os.getcwd(),
    "spark.sql.catalog.default_iceberg.cache-enabled": "false",
}
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()


def as_text(value: str, kind: str) -> str:
    """An expression for a value, or for each element of a list, in a form that PostgreSQL reads."""
    if kind.startswith("array<"):
        return f"transform({value}, element -> {as_text('element', kind[6:-1])})"
    forms = {
        "binary": "concat('\\\\x', hex({}))",
        "timestamp": "concat(string({}), '+00')",
        "date": "concat(lpad(if(year({0}) > 0, year({0}), 1 - year({0})), 5, '0'), right(string({0}), 6), "
        "if(year({0}) > 0, '', ' BC'))",
    }
    return forms.get(kind, "string({})").format(value)


def as_cell(value: str | list[str | None] | None) -> str | None:
    """Writes a list as a PostgreSQL array."""
    if not isinstance(value, list):
        return value
    escaped = (None if text is None else text.replace("\\", "\\\\").replace('"', '\\"') for text in value)
    return "{" + ",".join("NULL" if text is None else f'"{text}"' for text in escaped) + "}"


for line in sys.stdin:
    request = json.loads(line)
    try:
        table = spark.read.format("iceberg").load(request["folder"]).where(request["where"])
        values = (as_text("`" + name.replace("`", "``") + "`", kind) for name, kind in table.dtypes)
        rows = table.selectExpr(*values).collect()
        answer = {"Ok": {"columns": table.columns, "rows": [list(map(as_cell, row)) for row in rows]}}
    except Exception as error:  # noqa: BLE001 - the test is told
        answer = {"Err": str(error)[:1000]}
    print(json.dumps(answer), file=answers, flush=True)
