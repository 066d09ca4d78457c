"""Lets threadpoolctl see and limit jitdnn's threads, as scikit-learn and joblib's users expect."""

import sys

import threadpoolctl

from jitdnn.runtime import settings


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "jitdnn"
    # threadpoolctl finds pools by their shared library, and this is the only one that we load.
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        return settings.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        settings.set_num_threads(min(max(num_threads, 1), settings.MAX_THREADS))

    def get_version(self) -> str:
        # A package that is only on the path has no metadata to ask.
        return str(sys.modules["jitdnn"].__version__)


threadpoolctl.register(_Controller)
