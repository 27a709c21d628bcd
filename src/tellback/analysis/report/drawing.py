"""Renders Vega-Lite in a child process, since its JavaScript engine aborts the process on failure.

It fails under a limit on address space, for example, which clusters often set.
"""

import atexit
import json
import logging
import subprocess
import sys
import threading
from collections.abc import Mapping

logger = logging.getLogger(__name__)

_CHILD_SCRIPT = """
import json, sys, vl_convert
for line in sys.stdin:
    try:
        drawn = vl_convert.vegalite_to_svg(json.loads(line), allowed_base_urls=[])
    except ValueError:
        drawn = None
    print(json.dumps(drawn), flush=True)
"""


class Renderer:
    """A child process that starts with the first figure, and is kept since starting is slow."""

    def __init__(self) -> None:
        """Registers the cleanup at exit. The child process starts with the first figure."""
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._has_failed = threading.Lock(), False
        atexit.register(self.close)

    def render_svg(self, spec: Mapping[str, object]) -> str | None:
        """Renders a Vega-Lite spec as SVG, or returns None if the figure cannot be drawn."""
        with self._lock:
            try:
                return (
                    None if self._has_failed else self._send_spec(json.dumps(spec, default=float))
                )
            except (OSError, ValueError):
                logger.warning(
                    "The report has no figures, because their renderer has failed. It needs more "
                    "address space than `ulimit -v` often allows. `tellback report` makes it again."
                )
                self._has_failed = True
                self.close()
                return None
            except BaseException:  # otherwise the pending output would be read as the next figure
                self.close()
                raise

    def _send_spec(self, spec: str) -> str | None:
        """Sends a JSON spec to the child process, starting it if needed, and returns its SVG."""
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        print(spec, file=self._process.stdin, flush=True)
        svg: str | None = json.loads(self._process.stdout.readline())
        return svg

    def close(self) -> None:
        """Kills the child process that renders figures, if it has started."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()


RENDERER = Renderer()
