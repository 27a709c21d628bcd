"""Runs inside a network namespace that has only loopback, and prints what happened as JSON."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from support import command_line
from support.data import name_colors, read_colors
from support.on_loopback import bring_loopback_up
from support.server import ChatServer, serving


def main(data, folder):
    bring_loopback_up()
    killed, lock = [], threading.Lock()

    def script(seen):
        with lock:
            if seen.colors and not killed:
                children = psutil.Process().children(recursive=True)
                busy = [p for p in children if "ray::_Actor.answer" in " ".join(p.cmdline())]
                killed.append(busy[0].pid)
                busy[0].kill()
        return name_colors(seen) if seen.colors else read_colors(seen)

    server = ChatServer(script)
    with serving(server.handler()) as server.url:
        line = command_line(
            *("run", "captionqa", "--data", data, "--output_path", folder, "--json", "--no_report"),
            *("--model", "local-chat-completions", "--model_args", server.args),
            *("--reader", "local-chat-completions", "--reader_args", server.args + "-reader"),
            *("--ray_address", "local", "--workers", 2),
        )
        done = subprocess.run(line, capture_output=True, text=True)
    print(json.dumps({"killed": killed, "stdout": done.stdout, "stderr": done.stderr}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
