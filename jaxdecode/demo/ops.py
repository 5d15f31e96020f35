"""Runs a config of `[[op]]` tables, each a call with small inputs, and prints the results."""

import inspect
import json
import math
from typing import Any

import jax
import numpy as np

import jaxdecode
from jaxdecode.demo.config import read_toml, shipped_configs
from jaxdecode.demo.errors import first_line, suggest
from jaxdecode.demo.request import FILTERS
from jaxdecode.demo.table import Natural, String, Table

_NOT_FROM_A_FILE = ("key", "implementation", "axis_name")
_DIGITS = 4


def names() -> list[str]:
    """The ops that a config may call are those that the shipped one shows."""
    return [op.get("name", String) for op in read_toml(shipped_configs()["ops"]).tables("op")]


def run_ops(config: Table, *, as_json: bool, implementation: str) -> None:
    config.allow_only(["op"])
    calls = [(table, *_read_call(table, implementation)) for table in config.tables("op")]
    for table, name, arguments in calls:
        try:
            result = getattr(jaxdecode, name)(**arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise table.error(f"{first_line(error)}.") from None
        parts = result._asdict() if hasattr(result, "_asdict") else {"result": result}
        values = {part: np.asarray(value).tolist() for part, value in parts.items()}
        if as_json:
            print(json.dumps({"op": name} | {k: _finite(v) for k, v in values.items()}))
            continue
        inputs = {key: value for key, value in table.entries.items() if key != "name"}
        print(name, *(f"    {key} = {value}" for key, value in inputs.items()), sep="\n")
        print(*(f" -> {part} = {_rounded(value)}" for part, value in values.items()), "", sep="\n")


def _read_call(table: Table, implementation: str) -> tuple[str, dict[str, Any]]:
    name = table.get("name", String)
    if name not in (known := names()):
        raise table.error(f"unknown op {name!r}. {suggest(name, known, 'ops')}")
    parameters = inspect.signature(getattr(jaxdecode, name)).parameters
    keys = ["name", "seed"] if "key" in parameters else ["name"]
    for key, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keys += ["temperature", *FILTERS, "min_p_first", "top_p_first"]
        elif key not in _NOT_FROM_A_FILE:
            keys.append(key)
    table.allow_only(keys)

    arguments = {key: value for key, value in table.entries.items() if key not in ("name", "seed")}
    if "key" in parameters:
        arguments["key"] = jax.random.key(table.get("seed", Natural, 0))
    if "implementation" in parameters:
        arguments["implementation"] = implementation
    for key, parameter in parameters.items():
        required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        if required and key not in arguments:
            raise table.error(f"{key} is missing.")
    return name, arguments


def _rounded(value: Any) -> Any:
    return jax.tree.map(lambda x: round(x, _DIGITS) if isinstance(x, float) else x, value)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become the strings "-inf", "inf" and "nan"."""
    return jax.tree.map(lambda x: x if math.isfinite(x) else str(x), value)
