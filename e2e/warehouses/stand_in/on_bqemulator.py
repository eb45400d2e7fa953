"""bqemulator, an imitation of BigQuery's REST API, behind our token service. Its own answers go to the client."""

import asyncio
import base64
import datetime
import sys
import threading
from pathlib import Path

import bigquery_api
import duckdb
import httpx
from bqemulator.config import Settings
from bqemulator.server import EmulatorServer
from engine import Result
from foreign import Foreign
from web import Refused, Reply, Request


class Emulator(Foreign):
    quote = "`"

    def __init__(self) -> None:
        super().__init__()
        # It would download them otherwise.
        for file in Path(sys.prefix).glob("lib/*/site-packages/duckdb_extension_*/**/*.duckdb_extension"):
            duckdb.execute(f"INSTALL '{file}'")
        server = EmulatorServer(Settings(rest_port=0, grpc_port=0, default_project_id="shop", log_level="error"))
        loop = asyncio.new_event_loop()
        loop.run_until_complete(server.start())
        threading.Thread(target=loop.run_forever, daemon=True).start()
        self.client = httpx.Client(base_url=server.rest_url, timeout=None)

    def execute(self, sql: str) -> Result:
        query = {"query": sql, "useLegacySql": False, "formatOptions": {"useInt64Timestamp": True}}
        answer = self.client.post(f"{bigquery_api.JOBS}/queries", json=query).json()
        if error := answer.get("error") or answer.get("errors"):
            raise Refused(str(error))
        types = [(each["name"], each["type"].replace("BYTES", "BLOB")) for each in answer["schema"]["fields"]]
        raw = Result(types, [[cell["v"] for cell in row["f"]] for row in answer.get("rows", [])])
        return Result(types, raw.map(text))


def text(kind: str, value: str) -> str:
    if kind == "TIMESTAMP":
        return f"{datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=int(value))}+00"
    return base64.b64decode(value).hex() if kind == "BLOB" else value


class BigQuery(bigquery_api.BigQuery):
    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.engine = Emulator()

    def authorized(self, request: Request) -> Reply:
        headers = {name: value for name, value in request.headers.items() if name.lower().startswith("content-")}
        with self.engine.lock:
            answer = self.engine.client.request(request.method, request.target, headers=headers, content=request.body)
        return Reply(answer.status_code, answer.content, {"Location": answer.headers.get("location", "")})
