"""Finds and reads a config. Every mistake in it is reported here, before any download."""

import dataclasses
import importlib.util
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from jaxdecode.demo.errors import InputError, suggest
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.request import KEYS, MAX_SEED, RequestConfig, parse_request, path_in
from jaxdecode.demo.table import (
    PAST_LIMITS,
    SHOWN_CHARS,
    Count,
    Flag,
    Natural,
    String,
    Table,
    integers,
    keys_of,
)

Dtype = Literal["float32", "bfloat16", "float16"]
_MAX_CONFIG_MIB = 64
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Config:
    model: str | Path | Llama  # A hub name, a folder, or the sizes of a model with random weights.
    requests: tuple[RequestConfig, ...] = ()
    round_shapes: bool = False  # To powers of two, so that the next prompt finds them compiled.
    dtype: Annotated[Dtype, Meta(description='"float32", "bfloat16" or "float16"')] = "float32"
    token_budget: Count = 64
    max_slots: Count = 4
    max_draft: Natural = 0
    split_images: Annotated[bool | None, Meta(description="true or false")] = None
    min_p_first: Flag = False
    top_p_first: Flag = False


TOP_KEYS = ("model", "request", *keys_of(Config))
MODEL_KEYS = tuple(keys_of(Llama))


def shipped_folder() -> Path:
    spec = importlib.util.find_spec("jaxdecode.configs")
    # A checkout that was never installed has the configs beside the package, not in it.
    return (
        Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[2] / "configs"
    )


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    return {path.stem: path for path in sorted(shipped_folder().glob("*.toml"))}


def find_config(name: str) -> Path:
    """The file at this path, else the shipped config of this name."""
    path, shipped = path_in(Path(), name), shipped_configs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    # `configs/greedy.toml`, as it is called in a checkout, works from any folder.
    if (stem := name.removeprefix("configs/").removesuffix(".toml")) in shipped:
        return shipped[stem]
    problem = "is a folder, not a config" if os.path.isdir(path) else "is no file or shipped config"
    hint = suggest(path.stem, shipped, "shipped configs")
    raise InputError(f"{name!r} {problem}. {hint} To give a prompt, use --prompt.")


def read_toml(path: Path) -> Table:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read((_MAX_CONFIG_MIB << 20) + 1)
        if len(text) > _MAX_CONFIG_MIB << 20:
            raise InputError(
                f"{path} is over {_MAX_CONFIG_MIB} MiB, the most that a config may be."
            )
        return Table.of_file(tomllib.loads(text), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # The line's repr shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = " in " + repr(text.split("\n")[int(place[1]) - 1][:SHOWN_CHARS]) if place else ""
        raise InputError(f"{path} is not valid TOML: {error}{line}.") from None
    except (RecursionError, ValueError):  # Python's own limits, which lie beyond ours.
        raise InputError(f"{path}: {PAST_LIMITS}") from None


def parse_config(table: Table, folder: Path) -> Config:
    """A model config. Its paths are relative to `folder`."""
    table.allow_only(TOP_KEYS)
    model: str | Path | Llama
    if isinstance(table.entries.get("model"), dict):
        table.table("model").forbid(TOP_KEYS, "must come before the [model] table")
        table.table("model").allow_only(MODEL_KEYS)
        model = Llama.from_table(table.table("model"))
    else:
        model = find_model(table.get("model", String), folder)
    requests: list[RequestConfig] = []
    for entry in table.tables("request"):
        entry.forbid(TOP_KEYS, "must come before the first [[request]]")
        entry.allow_only([*KEYS, "samples"])
        if isinstance(model, Llama):
            lack = "and a [model] table has none"
            entry.forbid(("prompt", "stop", "choices"), f"needs a tokenizer, {lack}")
            entry.forbid(("images",), f"needs a vision tower, {lack}")
        request = parse_request(entry, len(requests), folder)
        # The table stands for that many requests, which differ only in their seeds.
        for sample in range(entry.get("samples", Annotated[int, integers(1, 1024)], 1)):
            seed = (request.seed + sample) % (MAX_SEED + 1)
            requests.append(dataclasses.replace(request, seed=seed))
    return table.read(Config, model=model, requests=tuple(requests))


def find_model(name: str, folder: Path) -> str | Path:
    """The folder of this name, else the name itself, for the hub."""
    path = path_in(folder, name)
    if name and os.path.isdir(path):
        return path
    if not _HUB_NAME.fullmatch(name) or os.path.exists(path):
        raise InputError(
            f"the model {name!r} is neither a folder nor a hub name like 'owner/name'."
        )
    return name
