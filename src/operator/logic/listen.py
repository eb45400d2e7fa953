"""Runs each Python file that the run's container names on the socket, with that connection as its input and output."""

import os
import signal
import socket
import sys

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
if os.path.exists(sys.argv[1]):
    os.remove(sys.argv[1])
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
while True:
    with listener.accept()[0] as connection:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            program = connection.makefile("rb", buffering=0).readline().rstrip()
            for descriptor in range(3):
                os.dup2(connection.fileno(), descriptor)
            os.execv(sys.executable, [sys.executable, program])
