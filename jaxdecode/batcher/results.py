"""Gathers the reports of a batcher's steps into the arrays that `generate` returns."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxdecode.batcher.step_report import StepReport, TokenLogprobs
from jaxdecode.loops.loop import Generation
from jaxdecode.loops.stopping import Finish
from jaxdecode.sampling.report import Report


def generation_of(reports: Iterable[StepReport], request_ids: range, report: Report) -> Generation:
    """A row for each request, padded to the longest."""
    rows: list[list[tuple[int, TokenLogprobs | None]]] = [[] for _ in request_ids]
    finish = np.zeros(len(rows), np.int32)
    for step in reports:
        for index, (request_id, token, ended) in enumerate(step.events):
            row = request_ids.index(request_id)
            finish[row] = ended or Finish.RUNNING
            if token >= 0:
                rows[row].append((token, step.logprobs[index] if step.logprobs else None))

    lengths = np.array(list(map(len, rows)), np.int32)
    drawn = [entry for row in rows for entry in row]
    used = np.arange(lengths.max(initial=0)) < lengths[:, None]
    fields: dict[str, Any] = {"lengths": lengths, "finish": finish}
    for name, blank in report.blank().items():
        fields[name] = np.broadcast_to(blank, used.shape + blank.shape).copy()
        values = [token if name == "token" else getattr(record, name) for token, record in drawn]
        fields[name][used] = np.reshape(values, (-1, *blank.shape))
    tokens, logprobs = fields.pop("token"), fields.pop("logprob", None)
    return jax.device_put(
        Generation(tokens, logprobs=logprobs, state=None, processor_state=None, **fields)
    )
