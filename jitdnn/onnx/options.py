"""ONNX Runtime's settings, so that its scripts run unchanged. Most have nothing to steer here."""

from dataclasses import dataclass, field
from enum import IntEnum

PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """Every level gives the same program."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """In either mode kernels run one after another, each on all the threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. With 0, `jitdnn.set_num_threads` decides."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    log_severity_level: int = -1
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that was added under this key."""
        return self._entries[key]


@dataclass
class RunOptions:
    """They have no effect."""

    log_severity_level: int = -1


def get_available_providers() -> list[str]:
    """There is only the CPU."""
    return [PROVIDER]


def get_device() -> str:
    """There is only the CPU."""
    return "CPU"
