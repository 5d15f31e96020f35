"""Gathers the outcomes of a batcher's steps into the arrays that `generate` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdecode.batcher import prompts
from jaxdecode.batcher.outcome import Events, Outcome
from jaxdecode.loops.loop import Generation
from jaxdecode.sampling.report import Report
from jaxdecode.scoring.result import Score


def generation_of(
    steps: Iterable[Outcome], request_ids: range, scored: Sequence[int], report: Report
) -> Generation:
    """A row for each request, padded to the longest. `scored` has the scored prompts' lengths."""
    count, blanks, none = len(request_ids), report.blank(), np.zeros(0, int)
    finish, stop_index = np.zeros(count, np.int32), np.full(count, -1, np.int32)
    prompt: Score | None = prompts.blank(report.top_n, count, max(scored)) if scored else None
    events = [Events(none, none, {name: x[None][:0] for name, x in blanks.items()})]
    for step in steps:
        events.append(step.events)
        for request_id, place in step.stops.items():
            stop_index[request_ids.index(request_id)] = place
        for request_id, score in step.prompts.items():
            for table, own in zip(*map(jax.tree.leaves, (prompt, score)), strict=True):
                table[request_ids.index(request_id), : len(own)] = own

    ids, ended, drawn = jax.tree.map(lambda *parts: np.concatenate(parts), *events)
    rows = ids - request_ids.start
    finish[rows[ended > 0]] = ended[ended > 0]
    order = np.argsort(rows, kind="stable")
    order = order[drawn["token"][order] >= 0]
    lengths = np.bincount(rows[order], minlength=count).astype(np.int32)
    used = np.arange(lengths.max(initial=0)) < lengths[:, None]
    fields: dict[str, Any] = {
        "lengths": lengths,
        "finish": finish,
        "stop_index": stop_index,
        "prompt": prompt,
    }
    for name, blank in blanks.items():
        fields[name] = np.broadcast_to(blank, used.shape + blank.shape).copy()
        fields[name][used] = drawn[name][order]
    tokens, logprobs = fields.pop("token"), fields.pop("logprob", None)
    return jax.device_put(
        Generation(tokens, logprobs=logprobs, state=None, processor_state=None, **fields)
    )
