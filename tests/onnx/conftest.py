import os

import pytest

pytest.importorskip("onnx")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
