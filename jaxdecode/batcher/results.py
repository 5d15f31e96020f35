"""Gathers the reports of a batcher's steps into the arrays that `generate` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdecode.batcher import prompts
from jaxdecode.batcher.step_report import StepReport, TokenLogprobs
from jaxdecode.loops.loop import Generation
from jaxdecode.loops.stopping import Finish
from jaxdecode.sampling.report import Report
from jaxdecode.scoring.result import Score


def generation_of(
    reports: Iterable[StepReport], request_ids: range, scored: Sequence[int], report: Report
) -> Generation:
    """A row for each request, padded to the longest. `scored` has the scored prompts' lengths."""
    rows: list[list[tuple[int, TokenLogprobs | None]]] = [[] for _ in request_ids]
    finish = np.zeros(len(rows), np.int32)
    stop_index = np.full_like(finish, -1)
    prompt: Score | None = prompts.blank(report.top_n, len(rows), max(scored)) if scored else None
    for step in reports:
        for request_id, place in step.stops.items():
            stop_index[request_ids.index(request_id)] = place
        for request_id, score in step.prompts.items():
            for table, own in zip(*map(jax.tree.leaves, (prompt, score)), strict=True):
                table[request_ids.index(request_id), : len(own)] = own
        for index, (request_id, token, ended) in enumerate(step.events):
            row = request_ids.index(request_id)
            finish[row] = ended or Finish.RUNNING
            if token >= 0:
                rows[row].append((token, step.logprobs[index] if step.logprobs else None))

    lengths = np.array(list(map(len, rows)), np.int32)
    drawn = [entry for row in rows for entry in row]
    used = np.arange(lengths.max(initial=0)) < lengths[:, None]
    fields: dict[str, Any] = {
        "lengths": lengths,
        "finish": finish,
        "stop_index": stop_index,
        "prompt": prompt,
    }
    for name, blank in report.blank().items():
        fields[name] = np.broadcast_to(blank, used.shape + blank.shape).copy()
        values = [token if name == "token" else getattr(record, name) for token, record in drawn]
        fields[name][used] = np.reshape(values, (-1, *blank.shape))
    tokens, logprobs = fields.pop("token"), fields.pop("logprob", None)
    return jax.device_put(
        Generation(tokens, logprobs=logprobs, state=None, processor_state=None, **fields)
    )
