"""Finds and reads a config. Every mistake in it is reported here, before any download."""

import dataclasses
import importlib.util
import os
import re
import tomllib
from pathlib import Path
from typing import Any, Literal

from jaxdecode.core.settings import ORDER_FLAGS, PENALTIES, SAMPLING
from jaxdecode.demo.constraints import Constraints
from jaxdecode.demo.errors import InputError, suggest
from jaxdecode.demo.keys import BEAM_KEYS, PENALTY_KEYS, PROMPT_KEYS, REQUEST_KEYS, SAMPLING_KEYS
from jaxdecode.demo.models.llama import Llama
from jaxdecode.demo.table import PAST_LIMITS, SHOWN_CHARS, Table
from jaxdecode.sampling.fields import Range

DTYPES = ("float32", "bfloat16", "float16")
_BATCHER_KEYS = ("token_budget", "max_slots", "max_draft")
TOP_KEYS = ("model", "dtype", *_BATCHER_KEYS, "split_images", *ORDER_FLAGS, "request")
# The fields with a default are those that only a checkpoint sets.
MODEL_KEYS = tuple(f.name for f in dataclasses.fields(Llama) if f.default is dataclasses.MISSING)
TOKEN_BUDGET = 64
_MAX_CONFIG_MIB = 64
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MAX_BEAMS = 1024  # Each beam holds a copy of the KV cache.
_MAX_SAMPLES = 1024
_MAX_LENGTH_PENALTY = 8  # A length to a higher power can overflow float32.
_MAX_SEED = 2**32 - 1  # Larger seeds would give the keys of smaller ones.


@dataclasses.dataclass(frozen=True)
class BeamSettings:
    num_beams: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    renormalize: bool


@dataclasses.dataclass(frozen=True)
class RequestConfig:
    """One `[[request]]`. `prompt` is a text, token ids, or how many random ids to draw."""

    prompt: str | tuple[int, ...] | int
    position: int  # Among the requests. Samples share their first one's, and so a random prompt.
    system: str | None
    chat: bool
    images: tuple[Path, ...]
    max_new_tokens: int
    sampling: dict[str, Any]  # Keywords of `jaxdecode.Request`, as are the penalties.
    penalties: dict[str, Any]
    constraints: Constraints
    seed: int
    stop: tuple[str, ...]
    choices: tuple[str, ...]
    beams: BeamSettings | None


@dataclasses.dataclass(frozen=True)
class Config:
    """`model` is a hub name, a folder, or the sizes of a model with random weights."""

    model: str | Path | Llama
    dtype: str
    token_budget: int
    max_slots: int
    max_draft: int
    split_images: bool | None
    order: dict[str, Any]  # The flags of `jaxdecode.Batcher` that reorder the filters.
    requests: tuple[RequestConfig, ...]
    round_shapes: bool = False  # To powers of two, so that the next prompt finds them compiled.


def shipped_folder() -> Path:
    spec = importlib.util.find_spec("jaxdecode.configs")
    # A checkout that was never installed has the configs beside the package, not in it.
    return (
        Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[2] / "configs"
    )


def shipped_configs() -> dict[str, Path]:
    """The configs that come with the package, by name."""
    return {path.stem: path for path in sorted(shipped_folder().glob("*.toml"))}


def summary(path: Path) -> str:
    """A shipped config's opening comment."""
    return path.read_text("utf-8").partition("\n")[0].lstrip("# ")


def find_config(name: str) -> Path:
    """The file at this path, else the shipped config of this name."""
    path, shipped = _path(Path(), name), shipped_configs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    # `configs/greedy.toml`, as it is called in a checkout, works from any folder.
    if (stem := name.removeprefix("configs/").removesuffix(".toml")) in shipped:
        return shipped[stem]
    problem = "is a folder, not a config" if os.path.isdir(path) else "is no file or shipped config"
    raise InputError(f"{name!r} {problem}. {suggest(path.stem, shipped, 'shipped configs')}")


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
    if isinstance(table.get("model"), dict):
        table.table("model").forbid(TOP_KEYS, "must come before the [model] table")
        table.table("model").allow_only(MODEL_KEYS)
        model = Llama.from_table(table.table("model"))
    else:
        model = find_model(table.string("model"), folder)
    requests = table.tables("request")
    if isinstance(model, Llama):
        for request in requests:
            request.forbid(
                ("prompt", "stop", "choices"), "needs a tokenizer, and a [model] table has none"
            )
            request.forbid(("images",), "needs a vision tower, and a [model] table has none")
    return Config(
        model=model,
        dtype=table.choice("dtype", DTYPES, "float32"),
        token_budget=table.integer("token_budget", TOKEN_BUDGET),
        max_slots=table.integer("max_slots", 4),
        max_draft=table.integer("max_draft", 0, low=0),
        split_images=table.flag("split_images") if "split_images" in table else None,
        order={name: table.flag(name, False) for name in ORDER_FLAGS},
        requests=tuple(_with_samples(requests, folder)),
    )


def _with_samples(tables: list[Table], folder: Path) -> list[RequestConfig]:
    """A table stands for `samples` requests, which differ only in their seeds."""
    requests: list[RequestConfig] = []
    for table in tables:
        request = parse_request(table, len(requests), folder)
        if request.beams:
            table.forbid(["samples"], "does not apply to a beam search; remove it, or num_beams")
        for sample in range(table.integer("samples", 1, high=_MAX_SAMPLES)):
            seed = (request.seed + sample) % (_MAX_SEED + 1)
            requests.append(dataclasses.replace(request, seed=seed))
    return requests


def find_model(name: str, folder: Path) -> str | Path:
    """The folder of this name, else the name itself, for the hub."""
    path = _path(folder, name)
    if name and os.path.isdir(path):
        return path
    if not _HUB_NAME.fullmatch(name) or os.path.exists(path):
        raise InputError(
            f"the model {name!r} is neither a folder nor a hub name like 'owner/name'."
        )
    return name


def parse_request(table: Table, position: int, folder: Path) -> RequestConfig:
    table.forbid(TOP_KEYS, "must come before the first [[request]]")
    table.allow_only([*REQUEST_KEYS, "samples"])
    images = tuple(_path(folder, name) for name in table.strings("images"))
    for path in images:
        if not os.path.isfile(path):
            raise table.error(f"there is no image file {path}.")
    if "choices" in table:
        table.forbid(["stop"], f"would cut an answer short; remove it, or {table.name('choices')}")
    if table.get("choices", False) == []:
        raise table.wrong("choices", "a list of at least one string")
    return RequestConfig(
        prompt=_parse_prompt(table),
        position=position,
        system=table.string("system") if "system" in table else None,
        chat=table.flag("chat", False),
        images=images,
        max_new_tokens=table.integer("max_new_tokens", 32),
        sampling={name: _setting(table, name, limits) for name, limits in SAMPLING.items()},
        penalties={
            name: _setting(table, key, PENALTIES[name]) for name, key in PENALTY_KEYS.items()
        },
        constraints=Constraints.from_table(table),
        seed=table.integer("seed", position, low=0, high=_MAX_SEED),
        stop=table.strings("stop"),
        choices=table.strings("choices"),
        beams=_parse_beams(table),
    )


def _path(folder: Path, name: str) -> Path:
    return folder / (name if "\0" in name else os.path.expanduser(name))  # A NUL names nothing.


def _setting(table: Table, key: str, limits: Range) -> float:
    if limits.is_integer:
        return table.integer(key, int(limits.off), low=-1)  # Some engines write off as -1.
    return table.number(key, limits.off, low=limits.low, high=limits.high)


def _parse_prompt(table: Table) -> str | tuple[int, ...] | int:
    given = [key for key in PROMPT_KEYS if key in table]
    if len(given) > 1:
        raise table.error(f"give {table.name(given[0])} or {table.name(given[1])}, not both.")
    if not table.flag("chat", False):
        table.forbid(
            ["system"], f"applies only to a {table.name('prompt')} with {table.name('chat')}"
        )
    if given in ([], ["prompt"]):
        return table.string("prompt")
    if table.flag("chat", False):
        table.forbid(["chat"], f"applies to {table.name('prompt')}, not to {table.name(given[0])}")
    return (
        table.token_ids("prompt_ids") if "prompt_ids" in table else table.integer("prompt_length")
    )


def _parse_beams(table: Table) -> BeamSettings | None:
    if "num_beams" not in table:
        table.forbid(BEAM_KEYS, f"applies only with {table.name('num_beams')}")
        return None
    conflict = f"does not apply to a beam search; remove it, or {table.name('num_beams')}"
    table.forbid(SAMPLING_KEYS, conflict)
    if table.number("temperature", 0.0) not in (0, 1):
        table.forbid(["temperature"], conflict)
    early_stopping = table.get("early_stopping", False)
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise table.wrong("early_stopping", 'true, false or "never"')
    return BeamSettings(
        num_beams=table.integer("num_beams", high=_MAX_BEAMS),
        length_penalty=table.number(
            "length_penalty", 1.0, low=-_MAX_LENGTH_PENALTY, high=_MAX_LENGTH_PENALTY
        ),
        early_stopping=early_stopping,
        renormalize=table.flag("renormalize", False),
    )
