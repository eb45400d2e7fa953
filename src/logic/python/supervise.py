"""Runs the step in this folder. Kills all of the step's processes when it exits or when standard input closes."""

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

    def kill_when_input_closes() -> None:
        with contextlib.suppress(OSError):
            os.read(0, 1)
        kill()

    threading.Thread(target=kill_when_input_closes, daemon=True).start()
    step.communicate(request)
    kill()
    with contextlib.suppress(FileNotFoundError):  # The folder is already deleted if the step was cancelled.
        (folder / "status").write_text(str(step.returncode))


main()
