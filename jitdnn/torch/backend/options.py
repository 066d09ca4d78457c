"""What `torch.compile(..., options=...)` may ask for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jitdnn.core.errors import InvalidArgumentsError

_VALUES: dict[str, tuple[Any, ...]] = {
    "freeze": (False, True),
    "fallback": (False, True),
    "math_mode": ("strict", "bf16"),
}


class Options(NamedTuple):
    freeze: bool = False
    fallback: bool = True
    math_mode: str = "strict"

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        if not isinstance(given, Mapping):
            raise InvalidArgumentsError(f"options is a {type(given).__name__}, but must be a dict")
        for name, value in given.items():
            if name not in _VALUES:
                raise InvalidArgumentsError(
                    f"jitdnn has no option {name!r}; it has {', '.join(_VALUES)}"
                )
            if not isinstance(value, int | str) or value not in _VALUES[name]:
                allowed = " or ".join(map(repr, _VALUES[name]))
                raise InvalidArgumentsError(f"option {name} is {value!r}, but must be {allowed}")
        return Options(**given)
