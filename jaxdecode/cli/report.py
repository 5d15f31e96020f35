"""Formats a request's result, for people or as JSON."""

import json
import textwrap
from typing import Any

from jaxdecode.cli.terminal import printable
from jaxdecode.demo.config import RequestConfig
from jaxdecode.demo.result import Result

_PROMPT_CHARS = 80  # A heading recalls the prompt; it need not repeat it.
_NEUTRAL = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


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
    lines = [f"[{number}] {_describe_prompt(request)}", f"    ({_describe_settings(request)})"]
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


def _describe_settings(request: RequestConfig) -> str:
    changed = [
        f"{name} {getattr(request, name):g}"
        for name, neutral in _NEUTRAL.items()
        if getattr(request, name) != neutral
    ]
    if request.beams:
        beams = request.beams
        parts = [f"{beams.num_beams} beams", f"length_penalty {beams.length_penalty:g}", *changed]
    elif request.temperature == 0:
        parts = ["greedy", *changed]
    else:
        parts = [f"temperature {request.temperature:g}", *changed, f"seed {request.seed}"]
    return ", ".join(parts)
