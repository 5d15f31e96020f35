"""The decode step of language models: all between the last layer and the next input."""

from jaxdecode import paddle, rules
from jaxdecode.automata.automaton import Automaton
from jaxdecode.automata.vocabulary import Vocabulary
from jaxdecode.batcher.batcher import Batcher
from jaxdecode.batcher.packing import PackedBatch
from jaxdecode.batcher.request import ItemEncoder, Request
from jaxdecode.batcher.step_report import StepReport
from jaxdecode.core import export as _export
from jaxdecode.core.history import History
from jaxdecode.core.rule import Rule
from jaxdecode.loops.beam.advance import BeamResult, BeamState, beam_finalize, beam_init, beam_step
from jaxdecode.loops.beam.search import beam_search
from jaxdecode.loops.generate import generate
from jaxdecode.loops.generation_config import from_generation_config
from jaxdecode.loops.loop import Generation
from jaxdecode.loops.stopping import Finish
from jaxdecode.loops.stream import stream
from jaxdecode.ops.bans import apply_bad_words, apply_no_repeat_ngram
from jaxdecode.ops.beam_top_k import BeamCandidates, beam_top_k
from jaxdecode.ops.filter_logits import filter_logits
from jaxdecode.ops.min_p import min_p_filter
from jaxdecode.ops.next_token import next_token
from jaxdecode.ops.padding import Packed, rebuild_padding, remove_padding, restore_padding
from jaxdecode.ops.penalties import apply_logit_bias, apply_penalties, apply_token_mask
from jaxdecode.ops.propose_draft import propose_draft
from jaxdecode.ops.sample import sample
from jaxdecode.ops.schedule import StepPlan, schedule_step
from jaxdecode.ops.split_fuse import Chunks, ItemStarts, locate_items, split_fuse
from jaxdecode.ops.step.fused import NextToken
from jaxdecode.ops.top_k import TopK, top_k
from jaxdecode.ops.top_logprobs import TopLogprobs, top_logprobs
from jaxdecode.ops.verify_draft import VerifiedDraft, verify_draft
from jaxdecode.scoring.entropy import entropy
from jaxdecode.scoring.logprobs import logprobs
from jaxdecode.scoring.result import Score
from jaxdecode.scoring.score import score
from jaxdecode.scoring.teacher import Teacher
from jaxdecode.scoring.token_loss import token_loss

__version__ = "0.3.0"

__all__ = [
    "Automaton",
    "Batcher",
    "BeamCandidates",
    "BeamResult",
    "BeamState",
    "Chunks",
    "Finish",
    "Generation",
    "History",
    "ItemEncoder",
    "ItemStarts",
    "NextToken",
    "Packed",
    "PackedBatch",
    "Request",
    "Rule",
    "Score",
    "StepPlan",
    "StepReport",
    "Teacher",
    "TopK",
    "TopLogprobs",
    "VerifiedDraft",
    "Vocabulary",
    "apply_bad_words",
    "apply_logit_bias",
    "apply_no_repeat_ngram",
    "apply_penalties",
    "apply_token_mask",
    "beam_finalize",
    "beam_init",
    "beam_search",
    "beam_step",
    "beam_top_k",
    "entropy",
    "filter_logits",
    "from_generation_config",
    "generate",
    "locate_items",
    "logprobs",
    "min_p_filter",
    "next_token",
    "paddle",
    "propose_draft",
    "rebuild_padding",
    "remove_padding",
    "restore_padding",
    "rules",
    "sample",
    "schedule_step",
    "score",
    "split_fuse",
    "stream",
    "token_loss",
    "top_k",
    "top_logprobs",
    "verify_draft",
]

_export.register_types([globals()[name] for name in __all__], "jaxdecode")
