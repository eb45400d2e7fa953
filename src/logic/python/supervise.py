"""Runs the step in this folder, and kills all that it started once it ends or the input closes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path


def main() -> None:
    folder = Path(__file__).parent
    request = sys.stdin.buffer.readline()
    step = subprocess.Popen(
        [
            sys.executable,
            "-uBc",
            "import sys; sys.path.insert(0, sys.argv.pop()); import tailrace as t; t._run()",
            folder,
        ],
        cwd=folder,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **json.loads(request)["environment"]},
        stdin=subprocess.PIPE,
        start_new_session=True,
    )

    def kill() -> None:
        with contextlib.suppress(OSError):
            os.killpg(step.pid, signal.SIGKILL)

    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(0, 1)
        kill()

    threading.Thread(target=watch, daemon=True).start()
    step.communicate(request)
    kill()
    with contextlib.suppress(FileNotFoundError):  # The folder goes with a step that was given up.
        (folder / "status").write_text(str(step.returncode))


main()
