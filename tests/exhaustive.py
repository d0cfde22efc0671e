"""The tests that run only with `--exhaustive`, to keep CI short. Each is slow, and most have a
sibling or a smaller form that always runs. They are patterns for a test's name."""

EXHAUSTIVE = [
    # Compiling for an H100
    r"test_qwen3_8b.*",
    r"test_the_hybrids_in_nvfp4_at_their_whole_context\[Qwen3.5-27B\]",
    r"test_a_round_of_speculation.*",
    r"test_a_70b_llama_on_four_gpus\[None-80\]",
    r"test_a_vision_tower_at_its_largest_stays_within_its_budget\[qwen3_vl\]",
    r"test_every_packed_format_in_every_tiling\[(?!fp8\]|nvfp4|int4-g32x8|int6).*",
    r"test_every_kv_type_and_head_size\[(64|128)-.*",
    r"test_experts_in_every_tiling\[int6.*",
    r"test_stages_lanes_and_whole_experts_on_four_gpus",
    r"test_a_transducer_decodes_within_its_program",
    r"test_glm_on_four_gpus",
    r"test_a_model_that_sees_and_hears.*",
    r"test_the_hybrids_in_nvfp4_at_their_whole_context\[Qwen3.6-35B-A3B\]",
    # Interpreting GPU kernels
    r"test_the_real_kernels_pass_in_a_child_and_only_once",
    r"test_an_id_past_the_last_expert_adds_nothing\[mosaic-small\]",
    r"test_delta_rule\[mosaic-small-ragged\]",
    r"test_project\[mosaic-small-203-768-300-counts3-(?!fp8\]|nvfp4|int4-g32x8).*",
    r"test_delta_rule\[mosaic-small-several heads a page\]",
    r"test_attend\[mosaic-small-(page edges|one long row), (windowed|int8).*",
    # Plain XLA, which compiles slowly
    r"test_attend\[reference-bf16-.*, .*",
    r"test_attend\[reference-page edges, .*",
    r"test_what_is_stored_matches_an_independent_encoder\[reference-(bf16|256)-.*",
    r"test_temporaries_hold_neither_the_pool_nor_a_widened_weight\[prefill .*-reference\]",
    r"test_drafts_match_their_reference\[.* on plain XLA\]",
    r"test_the_reference_path\[(qwen3_5_moe|qwen2 windows|gpt2|qwen4_exp)\]",
    r"test_a_kv_type_stays_within_its_kl_limit\[k8v4-reference\]",
    r"test_logits_replies_and_the_next_turn\[(lfm2|qwen3_moe)-.*reference\]",
    r"test_nor_do_those_of_a_hybrid_with_experts\[reference\]",
    r"test_logits_and_replies_alone_together_and_again\[.* divided\]",
    r"test_logits_replies_and_the_next_turn\[glm5_next-.*reference\]",
    r"test_logits_replies_and_the_next_turn\[qwen3_moe-.*host_experts=1\]",
    # The flagships, where a family of their kind or another test of theirs does the same
    r"test_logits_replies_and_the_next_turn\[(qwen4_exp|glm5_next|gemma4)--\]",
    r"test_paused_requests_resume_with_the_same_result\[glm5_next-.*",
    r"test_an_evicted_context_comes_back_from_the_host_if_that_pays\[glm5_next-.*",
    r"test_drafts_match_their_reference\[shared KV for latent attention\]",
    r"test_speculation_drafts_as_on_one_device\[qwen3_5-mtp-adp=2,pp=2\]",
    # The self-check, on stand-ins
    r"test_sound_kernels_pass_.*",
    r"test_(fp8_inputs_are_tried_too|a_towers_attention_is_tried)",
    r"test_how_a_child_ends\[.*(raise|it is wrong).*",
    # Whole servers, and exporters
    r"test_the_gpu_check_runs_from_a_bare_checkout\[whole\]",
    r"test_a_kernel_that_fails_on_one_rank_is_dropped_by_all",
    r"test_the_first_stage_notices_a_wrong_kernel",
    r"test_two_nodes\[.*",
    r"test_gemma_as_mobius_exports_it\[default\]",
    r"test_phi_with_int4_adapters_and_fused_attention",
    # Many seeds
    r"test_random_settings_against_transformers\[.*many\]",
    # Real weights
    r"test_the_real_bart_gives_transformers_summary",
    r"test_a_fine_tune_says_what_it_does_in_transformers\[(?!language).*",
    r"test_no_word_spans_a_pause\[hiss\]",
    r"test_text_that_runs_out_of_tokens_is_decoded_in_parts\[word\]",
    r"test_whisper_base\[exact\]",
    r"test_the_real_whisper_says_what_onnxruntime_genai_does\[fp32\]",
    r"test_a_real_parakeet_says_what_transformers_does.*",
    r"test_gguf_against_llama_cpp\[(IQ4_XS|Q2_K|MXFP4)\]",
    r"test_exact_greedy_text\[Q4_K_M\]",
    r"test_fast_stays_within_its_kl_limit\[.*-portable\]",
]
