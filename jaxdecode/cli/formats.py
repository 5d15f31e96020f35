"""Formats a request's result, for people or as JSON."""

import json
import os
import textwrap
from typing import Any

from jaxdecode.cli.terminal import printable
from jaxdecode.demo.request import FILTERS, PENALTIES, RequestConfig
from jaxdecode.demo.result import Result

_PROMPT_CHARS = 80  # A heading recalls the prompt; it need not repeat it.


def as_json(result: Result) -> str:
    entries: dict[str, Any] = {key: getattr(result, key) for key in ("tokens", "text", "finish")}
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
    if request.prompt_length:
        return f"{request.prompt_length} random tokens"
    prompt = request.prompt_ids or request.prompt
    shown = json.dumps(prompt, ensure_ascii=False)
    shown = shown if len(shown) <= _PROMPT_CHARS else shown[:_PROMPT_CHARS] + "..."
    return " + ".join([*map(os.path.basename, request.images), shown])


def describe_settings(request: RequestConfig) -> str:
    changed = request.changed([*FILTERS, *PENALTIES.values()])
    settings = "".join(f", {key} {value:g}" for key, value in changed.items())
    if request.num_beams:
        return f"{request.num_beams} beams, length_penalty {request.length_penalty:g}{settings}"
    if request.temperature == 0:
        return f"greedy{settings}"
    return f"temperature {request.temperature:g}{settings}, seed {request.seed}"
