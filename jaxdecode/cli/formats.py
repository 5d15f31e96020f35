"""Formats a request's result, for people or as JSON."""

import json
import textwrap
from typing import Any

from jaxdecode.cli.terminal import printable
from jaxdecode.core.settings import PENALTIES, SAMPLING
from jaxdecode.demo.config import RequestConfig
from jaxdecode.demo.keys import PENALTY_KEYS
from jaxdecode.demo.result import Result

_PROMPT_CHARS = 80  # A heading recalls the prompt; it need not repeat it.


def as_json(result: Result) -> str:
    entries: dict[str, Any] = {
        "tokens": result.tokens,
        "text": result.text,
        "finish": result.finish,
    }
    if result.beams is not None:
        entries["beams"] = [beam._asdict() for beam in result.beams]
    if result.error:
        entries["error"] = result.error
    return json.dumps(entries)


def as_text(number: int, request: RequestConfig, result: Result, *, has_text: bool) -> str:
    lines = [f"[{number}] {_describe_prompt(request)}", f"    ({describe_settings(request)})"]
    if result.beams:
        for beam in result.beams:
            shown = json.dumps(beam.text if has_text else beam.tokens, ensure_ascii=False)
            lines.append(f"    {beam.score:8.4f}  {shown}")
    else:
        shown = printable(result.text) if has_text else str(result.tokens)
        lines.append(textwrap.indent(shown, "    "))
        lines.append(f"    ({len(result.tokens)} tokens, finish: {result.finish})")
    return printable("\n".join(lines)) + "\n"


def _describe_prompt(request: RequestConfig) -> str:
    prompt = request.prompt
    if isinstance(prompt, int):
        return f"{prompt} random tokens"
    shown = json.dumps(prompt, ensure_ascii=False)
    shown = shown if len(shown) <= _PROMPT_CHARS else shown[:_PROMPT_CHARS] + "..."
    return " + ".join([*(path.name for path in request.images), shown])


def describe_settings(request: RequestConfig) -> str:
    temperature = request.sampling["temperature"]
    changed = [
        f"{PENALTY_KEYS.get(name, name)} {value:g}"
        for name, value in (request.sampling | request.penalties).items()
        if name != "temperature" and value != (SAMPLING | PENALTIES)[name].off
    ]
    if request.beams:
        beams = request.beams
        parts = [f"{beams.num_beams} beams", f"length_penalty {beams.length_penalty:g}", *changed]
    elif temperature == 0:
        parts = ["greedy", *changed]
    else:
        parts = [f"temperature {temperature:g}", *changed, f"seed {request.seed}"]
    return ", ".join(parts)
