"""Once this is imported, a script that lacks a package ends with the command that installs it."""

import shlex
import sys
from pathlib import Path

# The scripts that need each extra of pyproject.toml. All others need "examples".
SCRIPTS = {
    "torch": "ddp",
    "resnet": "resnet18",
    "pretrained": "chat fine_tuning resnet50 sentence_search text_generation transcription",
}


def show_error(kind, error, traceback):
    sys.__excepthook__(kind, error, traceback)
    if issubclass(kind, ImportError):
        script, clone = Path(sys.argv[0]).stem, Path(__file__).resolve().parents[1]
        extra = next((name for name in SCRIPTS if script in SCRIPTS[name].split()), "examples")
        command = shlex.join(["pip", "install", "-e", f"{clone}[{extra}]"])
        print(f"\nTo install what this example needs, run: {command}", file=sys.stderr)


sys.excepthook = show_error
