"""Which tests each tier runs. Most of a test's time is compiling, so the slow ones are rationed.

quick   A little of everything that depends on the version of JAX. CI runs it on the other versions.
usual   Every op, loop and command, and a case of each kind of kernel check: `make test`.
ci      The rest of each kind of check, once. Most meshes, the examples and the manual are here.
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
    ops/test_min_p*inclusive scoring/test_replay*kept_matches*_native ops/test_padding*_xla
    automata/test_automaton*Walk automata/test_loops*on_a_mesh1 automata/test_loops*BeamS*oracle0
    scoring/test_score*oracle3 scoring/test_score*explicit1 scoring/test_score*inside_and_outside
    scoring/test_overflow*2_native ops/test_penalties ops/test_schedule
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
        ops/test_sample*every_path
        kernels/test_compiled*program_sample_151936 kernels/test_ptx*sample_8323
        kernels/test_threads kernels/test_crew
        loops/test_batcher_serving*save_steps_native demo/test_real_models*test_demo_config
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
        *_interpret kernels/ paddle/*_xla sampling/test_distribution*_xla xla/test_lowered*split
        native/test_fuzz*threads native/test_threshold*survivors[12]

        core/test_transforms*_xla core/test_transforms*empty core/test_sharding*two_processes
        core/test_sharding*ShardedVocabularyTest*explicit core/test_sharding*shard_map_d*_[48]
        core/test_sharding*reordered core/test_sharding*shard_map_replay
        core/test_sharding*whole_step core/test_sharding*shards_of_one

        ops/test_selection*XlaTest ops/test_selection*KernelTest ops/test_selection*EmulatorTest
        ops/test_sample*_xla ops/test_next_token*_xla ops/test_next_token*separate_ops
        ops/test_python_top_k*first ops/test_python_top_k*emulator
        scoring/test_overflow*_xla scoring/test_overflow*split scoring/test_overflow*logits_[19]
        scoring/test_replay*_xla scoring/test_replay*zero_gradient scoring/test_replay*forward_mode
        scoring/test_replay*stores_nothing
        scoring/test_score*_xla scoring/test_score*MeshTest scoring/test_score*any_batch[23]
        scoring/test_score*axes_of_one scoring/test_score*replays_a_rollouts
        scoring/test_score*oracle[245]
        scoring/test_score*harms_no_other1

        constraints/test_forcing*padded constraints/test_forcing*ForcingTest
        constraints/test_loops*_xla constraints/test_loops*mesh constraints/test_loops*reports
        constraints/test_loops*tokens_of_generate1 constraints/test_loops*traced_value
        automata/test_loops*_xla automata/test_loops*mesh automata/test_loops*give_way
        automata/test_loops*tokens_of_generate1 automata/test_loops*narrows
        automata/test_loops*lacks_another_ban

        loops/*_xla loops/test_long loops/test_generation_config*batch_[1-9]
        loops/test_generate*those_of_next_token[12]
        loops/test_batcher_properties*shapes loops/test_batcher_properties*more_slots
        loops/test_batcher_properties*small_budget loops/test_batcher_properties*sharing
        loops/test_batcher_serving*after_warmup loops/test_batcher_serving*DraftTest
        loops/test_batcher_serving*gets_no_draft loops/test_batcher_serving*FaultTest
        loops/test_batcher_serving*bad_row loops/test_prefixes*CallersDraftsTest
        loops/test_prefixes*free_slot_keeps loops/test_prefixes*salts_and_pictures

        demo/test_real_models demo/test_llama2_text demo/test_memory demo/test_run*half_precision
        demo/test_run*DraftTest*stop demo/test_run*DraftTest*oracle1 demo/test_run*keeps_to_its_own
        demo/test_run*only_the_tokenizer_names demo/test_run*constraints_reach
        demo/test_run*SamplesTest demo/test_run*ImageRequestTest demo/test_run*marks_of_thinking
        demo/test_architectures*past_the_tokenizer
        cli/test_cli*second_prompt cli/test_cli*ServingBenchmarkTest cli/test_cli*ctrl_c
        cli/test_cli*offline cli/test_bench*every_case_traces

        test_examples test_engines test_setups*under_x64
        test_docs*page_runs_distributed test_docs*page_runs_automata test_docs*page_runs_batching
        test_docs*page_runs_generation test_docs*page_runs_rl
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
