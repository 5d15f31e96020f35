"""Which tests each tier runs. Most of a test's time is compiling, so the slow ones are rationed.

quick   A little of everything that depends on the version of JAX. CI runs it on the other versions.
usual   Every op, loop and command, and a case of each kind of kernel check: `make test`.
ci      The rest of each kind of check, once.
full    Everything, on the whole grid of widths and dtypes.

A pattern matches a test's id from after "tests/", and may stop short of its end.
"""

import fnmatch
import os

TIERS = ("quick", "usual", "ci", "full")
TIER = os.getenv("JAXDECODE_TEST_TIER", "usual")

_QUICK = """
    core/test_errors core/test_backend core/test_settings test_api test_released
    core/test_sharding*shard_map_draws_2 core/test_sharding*explicit*2 core/test_sharding*export
    core/test_transforms*_sample_native core/test_transforms*_next_token_native
    core/test_transforms*_entropy_native core/test_transforms*mesh_min_p_filter_interpret
    native/test_call native/test_fuzz*calls5
    ops/test_sample*cases_usual ops/test_next_token*bad_row*_native ops/test_next_token*bad_row*_xla
    ops/test_top_k*special ops/test_beam_top_k*dead*_native ops/test_beam_top_k*dead*_xla
    ops/test_min_p*inclusive ops/test_replay*kept_matches*_native ops/test_padding*_xla
    automata/test_automaton*Walk automata/test_loops*on_a_mesh1 automata/test_loops*BeamS*oracle0
    ops/test_score*oracle3 ops/test_score*explicit1 ops/test_score*inside_and_outside
    ops/test_overflow*2_native ops/test_penalties ops/test_schedule
    loops/test_eager*test_a_ loops/test_eager*freed
    loops/test_long*copies loops/test_stream*Memory loops/test_stream*compiles
    loops/test_meshes loops/test_batcher.py*one_request_native constraints/test_loops*oracle
    kernels/test_compiled*program_sample_151936 kernels/test_ptx*sample_8323 kernels/test_threads
    test_setups*SavedProgram test_setups*short_drafts xla/test_lowered*one_device
"""
# The first rule that matches decides, and any other test is usual.
_RULES = {
    "usual": """
        ops/test_sample*cases_usual ops/test_next_token*bad_row*_xla ops/test_top_k*special
        ops/test_beam_top_k*dead ops/test_min_p*inclusive ops/test_padding
        ops/test_next_token*mixes_every_edit_xla ops/test_next_token*overturn*_xla
        ops/test_sample*every_path sampling/test_distribution*chi_square
        kernels/test_compiled*program_sample_151936 kernels/test_ptx*sample_8323
        kernels/test_threads kernels/test_crew
        demo/test_real_models*test_demo_config
    """,
    "full": """
        demo/test_real_models*all_tokens demo/test_real_models*other_budgets
        demo/test_real_models*greedy1
        ops/test_selection*KernelTest*151936 ops/test_selection*KernelTest*49152_float16
        ops/test_selection*KernelTest*top_p_then ops/test_selection*KernelTest*top_p_first
        ops/test_selection*EmulatorTest*128256 ops/test_selection*XlaTest*128256
        ops/test_sample*cases_*_first_interpret ops/test_sample*to_nothing*_top_*_interpret
        ops/test_sample*any_width_129*_xla ops/test_sample*any_width_1000*_xla
        ops/test_next_token*no_edit_interpret core/test_transforms*x64*_xla
        core/test_transforms*verify_draft_xla core/test_transforms*top_logprobs_xla
        ops/test_python_top_k*one_interpret ops/test_python_top_k*min_p_first_interpret
        loops/*drafts*_interpret loops/test_beam_search*vmap_interpret
        loops/test_beam_search*batched_interpret
    """,
    "ci": """
        *_interpret kernels/ demo/test_real_models
        ops/test_selection*XlaTest ops/test_selection*KernelTest ops/test_selection*EmulatorTest
        ops/test_sample*_xla ops/test_next_token*_xla ops/test_next_token*separate_ops
        sampling/test_distribution*_xla ops/test_overflow*_xla ops/test_overflow*split
        ops/test_replay*_xla constraints/test_forcing*padded*1 core/test_transforms*_xla
        automata/test_loops*_xla ops/test_python_top_k*first ops/test_python_top_k*emulator
        loops/*_xla loops/test_generation_config*batch_[123]? loops/test_batcher_properties*shapes
        loops/test_batcher_properties*more_slots loops/test_batcher_serving*after_warmup1
        loops/test_batcher_serving*lone_draft paddle/*_xla
        demo/test_run*half_precision cli/test_cli*second_prompt cli/test_cli*compared_with_none
        test_examples*retrieval test_examples*json_schema test_examples*draft_model
        test_examples*t5 test_examples*harm_no_other test_examples*flax test_examples*every_answer
        test_docs*page_runs_distributed test_setups*under_x64 core/test_sharding*two_processes
    """,
}


def matches(test_id, pattern):
    return fnmatch.fnmatchcase(test_id.removeprefix("tests/"), f"{pattern}*")


def tier_of(test_id):
    """The first tier that runs it. Each tier includes those before it."""
    for tier, patterns in {"quick": _QUICK, **_RULES}.items():
        if any(matches(test_id, pattern) for pattern in patterns.split()):
            return tier
    return "usual"


def runs(test_id):
    return TIERS.index(tier_of(test_id)) <= TIERS.index(TIER)


def unused(items):
    patterns = " ".join([_QUICK, *_RULES.values()]).split()
    return [p for p in patterns if not any(matches(item.nodeid, p) for item in items)]
