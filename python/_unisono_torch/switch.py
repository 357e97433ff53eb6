"""The variables that turn a plug-in on."""

import os

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.strip().lower() not in _ON + _OFF:
        raise ValueError(f"{variable} is {value!r}, and must be 1 or 0")
    return value.strip().lower() in _ON
