"""Runs each line of its input as a command, in one process that can load oneDNN.

A command's output is followed by a line that holds `END`, its status and its errors.
"""

import io
import json
import sys
from contextlib import redirect_stderr

from jitdnn.cli import main
from jitdnn.cli.peers.onednn_library import Library, NeedsPreloadError

END = "end of command: "

if __name__ == "__main__":
    try:
        Library()
    except NeedsPreloadError as need:
        need.restart()
    for line in sys.stdin:
        with redirect_stderr(io.StringIO()) as errors:
            status = main(line.split())
        print(END + json.dumps([status, errors.getvalue()]), flush=True)
