"""`jaxdecode bench --serving`: runs the serving benchmark, and prints its results."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxdecode.cli.terminal import note, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the serving benchmark")
    group.add_argument(
        "--serving",
        nargs="?",
        const="serving",
        metavar="CONFIG",
        help="time a config's requests through the batching loop, beside transformers if it is "
        "installed; the default config has 32 requests and random weights",
    )
    group.add_argument(
        "--model", help="with --serving, a hub name or a folder to use in place of the config's"
    )


def run(args: argparse.Namespace) -> int:
    from jaxdecode.bench import serving  # These need msgspec, which the other benchmarks do not.
    from jaxdecode.demo import config

    path = config.find_config(args.serving)
    workload = config.parse_config(config.read_toml(path), path.parent)
    if args.model is not None:
        workload = dataclasses.replace(workload, model=config.find_model(args.model, Path()))
    results = serving.measure(workload, 1 if args.quick else 3, note)
    print(json.dumps(results) if args.json else printable(_format(results)))
    return 0


def _format(results: dict[str, Any]) -> str:
    def milliseconds(spread: dict[str, float] | None) -> str:
        return f"{spread['median'] * 1e3:.1f} / {spread['p95'] * 1e3:.1f}" if spread else "-"

    rows = [["engine", "device", "tokens/s", "first token, ms", "between tokens, ms"]]
    for name, engine in results["engines"].items():
        latencies = engine["first_token_seconds"], engine["between_tokens_seconds"]
        rate = f"{engine['tokens_per_second']:.1f}"
        rows.append([name, engine["device"], rate, *map(milliseconds, latencies)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [
        "{model} in {dtype}: {requests} requests, {prompt_tokens} prompt tokens, {new_tokens} new "
        "tokens, {max_slots} slots, token budget {token_budget}".format(**results),
        ", ".join(f"{name} {version}" for name, version in results["versions"].items()),
        "",
        *("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows),
        "",
        f"Latencies are median / 95th percentile, in the median round of {results['rounds']}.",
        *(f"Not run: {name} ({why})" for name, why in results["not_run"].items()),
    ]
    if "speedup" in results:
        lines.append(
            "{speedup:.2f}x the tokens per second of transformers, with the same tokens in "
            "{same_tokens} of {requests} requests.".format(**results)
        )
    lines.append(
        "Shared prefixes: {reused} prompt tokens reused, for {speedup:.2f}x the tokens per second, "
        "with the same tokens in {same_tokens} of {0} requests.".format(
            results["requests"], **results["prefixes"]
        )
    )
    if "drafts" in results:
        lines.append(
            "Drafts of up to {max_draft}: {accepted} of {drafted} tokens accepted ({share:.0%}), "
            "for {speedup:.2f}x the tokens per second, with the same tokens in {same_tokens} of "
            "{0} requests.".format(results["requests"], **results["drafts"])
        )
    scheduler = results["scheduler"]
    lines.append(
        f"Scheduling {scheduler['slots']} slots: {scheduler['schedule_seconds'] * 1e6:.0f} us, "
        f"or {scheduler['share']:.2%} of a decode step of {scheduler['step_seconds'] * 1e3:.1f} ms."
    )
    return "\n".join(lines)
