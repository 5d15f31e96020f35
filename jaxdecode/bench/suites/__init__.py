"""The cases that `jaxdecode bench` times, with their rivals."""

from collections.abc import Callable, Iterator

from jaxdecode.bench.case import Case, Setup
from jaxdecode.bench.suites import (
    automata,
    batcher,
    growth,
    next_token,
    packing,
    reads,
    rules,
    sample,
    sampling,
    score,
    selection,
    sweep,
)

SUITES: dict[str, Callable[[Setup], Iterator[Case]]] = {
    "sample": sample.sample,
    "reads": reads.reads,
    "sweep": sweep.sweep,
    "eager": sweep.eager,
    "logprobs": sweep.only("logprobs", "entropy", "filter_logits"),
    "penalties": sweep.only("apply_"),
    "next_token": next_token.next_token,
    "replay": next_token.replay,
    "score": score.score,
    "generate": sampling.generate,
    "verify_draft": sampling.draft,
    "top_k": selection.top_k,
    "beam_top_k": selection.beam_top_k,
    "beam_step": selection.beam_step,
    "automata": automata.automata,
    "rules": rules.rules,
    "constraints": rules.constraints,
    "min_p_filter": selection.min_p_filter,
    "rebuild_padding": packing.rebuild_padding,
    "split_fuse": packing.split_fuse,
    "schedule_step": packing.schedule_step,
    "batcher": batcher.batcher,
    "growth": growth.growth,
}
DEFAULT = [name for name in SUITES if name not in ("logprobs", "penalties")]  # The sweep has those.
