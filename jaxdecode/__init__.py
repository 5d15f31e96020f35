"""The decode step of language models: all between the last layer and the next input."""

from jaxdecode.loops.stopping import Finish
from jaxdecode.ops.beam_top_k import BeamCandidates, beam_top_k
from jaxdecode.ops.logprobs import TopLogprobs, filter_logits, logprobs, top_logprobs
from jaxdecode.ops.min_p import min_p_filter
from jaxdecode.ops.padding import Packed, rebuild_padding, remove_padding, restore_padding
from jaxdecode.ops.sample import sample
from jaxdecode.ops.top_k import TopK, top_k
from jaxdecode.ops.verify_draft import VerifiedDraft, verify_draft

__version__ = "0.1.0"

__all__ = [
    "BeamCandidates",
    "Finish",
    "Packed",
    "TopK",
    "TopLogprobs",
    "VerifiedDraft",
    "beam_top_k",
    "filter_logits",
    "logprobs",
    "min_p_filter",
    "rebuild_padding",
    "remove_padding",
    "restore_padding",
    "sample",
    "top_k",
    "top_logprobs",
    "verify_draft",
]
