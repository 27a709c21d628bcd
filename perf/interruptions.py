"""Kill a run of each benchmark at 20 seeded random points, and compare it with an unbroken one.

    python perf/interruptions.py

Then time how long a dead server takes to be given up on.
"""

import json
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fakes
from smoke import choose_size

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.data import encqa_rows, write_crai
from support.server import ChatServer, serving

KILLS, LATE_KILLS = choose_size((20, 4), (1, 0))
CONCURRENT = 2


def write_sets(root: Path) -> dict[str, Path]:
    shared = fakes.write_questions(root / "set", 30, 120)
    fakes.write_images(shared, 30, 32)
    for index in range(30):
        fakes.write_clip(shared / f"{index}.mp4", 1, rate=2 + index % 3)
    charts = [
        row
        | {
            "image": f"{index}.jpg",
            "image_path": str(index),
            "question": f"{row['question']} {index}",
        }
        for index in range(25)
        for row in encqa_rows()
    ]
    (shared / "charts.json").write_text(json.dumps(charts))
    crai = write_crai(root / "crai", photos=range(1, 76))
    return {"captionqa": shared, "encqa": shared / "charts.json", "crai": crai, "video": shared}


def command(benchmark: str, data: Path, arguments: str, folder: Path) -> list[str]:
    line = [sys.executable, "-m", "tellback", "run", benchmark, "--json"]
    for role in ("model", "reader"):
        line += [f"--{role}", "local-chat-completions", f"--{role}_args", arguments]
    return [*line, "--data", str(data), "--output_path", str(folder)]


def finish(line: list[str]) -> object:
    result = json.loads(subprocess.check_output(line, stderr=subprocess.DEVNULL))
    return result["metrics"], result["tables"], Path(result["files"]["samples"]).read_text()


def interrupt(benchmark: str, data: Path, root: Path) -> bool:
    rng, reached, kill_at = random.Random(benchmark), threading.Event(), 0

    def script(seen: object) -> str:
        if len(server.seen) >= kill_at:
            reached.set()
        return fakes.reply_to(f"{seen.text} {seen.colors}")

    server = ChatServer(script)
    with serving(server.handler()) as server.url:
        arguments = f"{server.args},num_concurrent={CONCURRENT}"
        expected = finish(command(benchmark, data, arguments, root / f"{benchmark}-whole"))
        needed, server.seen[:], killed = len(server.seen), [], 0
        line = command(benchmark, data, arguments, root / f"{benchmark}-killed")
        for number, point in enumerate(
            sorted(rng.sample(range(1, needed), KILLS - LATE_KILLS)) + [0] * LATE_KILLS
        ):
            kill_at = max(point, len(server.seen) + 1)
            reached.clear()
            with subprocess.Popen(
                line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as run:
                if number < KILLS - LATE_KILLS:  # among the requests, a moment after one arrives
                    while run.poll() is None and not reached.wait(0.01):
                        pass
                    time.sleep(rng.uniform(0, 0.004))
                else:  # while the results are being worked out and written
                    index = root / f"{benchmark}-killed/run.json"
                    written = index.stat().st_mtime_ns
                    while run.poll() is None and index.stat().st_mtime_ns == written:
                        time.sleep(0.002)
                    time.sleep(rng.uniform(0, 0.3))
                killed += run.poll() is None
                run.kill()
        same = finish(line) == expected
    print(f"{benchmark}: {killed} kills; {len(server.seen)} requests for {needed}; same: {same}")
    return same


def time_dead_servers(data: Path, root: Path) -> None:
    for kind in ("refuses connections", "never answers")[: choose_size(2, 1)]:
        with socket.socket() as port:
            port.bind(("127.0.0.1", 0))
            if kind == "never answers":
                port.listen(64)
            arguments = f"base_url=http://127.0.0.1:{port.getsockname()[1]}/v1/chat/completions"
            started = time.perf_counter()
            done = subprocess.run(
                command("encqa", data, arguments, root / "dead"), capture_output=True
            )
        print(f"It {kind}: exit {done.returncode} after {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sets = write_sets(Path(scratch))
        outcomes = [
            interrupt(name, sets[name], Path(scratch)) for name in choose_size(sets, ["encqa"])
        ]
        time_dead_servers(sets["encqa"], Path(scratch))
    sys.exit(not all(outcomes))
