"""What each family's config leaves unsaid, by `model_type`. Data only.

A family in BASES is one that transformers implements, so it is known which keys it reads. Any other
is "open": it is taken to mean what its keys say. tests/tables/sweep.py checks these lists.
"""

from __future__ import annotations

from typing import Any

# The base where the config gives none.
BASES = {
    1_000: "nomic_bert",
    10_000: """
        afmoe arcee aria_text axk1 axk2 bamba beam blt_patcher chameleon codegen cohere2 cohere2_moe
        cohere_asr_v2_decoder cohere_asr_v2_encoder cohere_compass_text dbrx deepseek_ocr2_encoder
        deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dia_decoder dia_encoder
        diffllama diffusion_gemma_text doge dory dots1 dots3_note_audio_encoder
        embedding_gemma2_text esm esmc eurobert exaone4 exaone_moe falcon falcon_h1 flint gemma
        gemma2 gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text
        glm4v_text glm_image_text glm_moe_dsa glm_ocr_text glmasr_encoder gpt_neox gpt_neox_japanese
        gptj gradium_phonon_tts granite granite4_vision_text granite_docling_text granite_swa
        granitemoe granitemoe_swa granitemoehybrid granitemoeshared higgs_audio_v2 hrm_text
        hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hy_v4 hy_v4_vl_text hyperclovax idefics
        internlm3 iquestcoder jais2 jetmoe kolibri1 kolibri1_1 kyutai_speech_to_text laguna
        lara_mini lasr_encoder llama mellum mimi mimi_decoder mimi_encoder mimo_v2_flash minicpm3
        ministral ministral3 mistral mistral4 molmo2_text moonshine moonshine_streaming moshi
        muse_glimmer_text muse_spark_text nanochat nemotron nemotron3_5_transcribe_asr_audio
        nemotron3_5_transcribe_word_timestamp nemotron3_diarization_audio neomme neucodec olmo olmo2
        olmo_hybrid olmoe persimmon phi phi3 phi4_multimodal pocket_tts pocket_tts_audio_tokenizer
        pocket_tts_audio_tokenizer_decoder pocket_tts_audio_tokenizer_encoder qwen2 qwen2_5_omni_dit
        qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
        qwen3_omni_moe_talker_code_predictor qwen3_omni_moe_talker_text qwen4_exp_text
        qwen4_moe_text qwen4_text recurrent_gemma roformer sarvam_mla seamless_m4t seed_oss stablelm
        starcoder2 step3p5 t5_gemma_module timesfm2_5 ultrabert unlimited_ocr_text vaultgemma
        voxtral_realtime_encoder voxtral_realtime_text wav2vec2-bert wav2vec2-conformer xcodec2
        youtu zamba2 zaya
        """,
    20_000: "jina_embeddings_v3 pe_audio_encoder pe_audio_video_encoder pe_video_encoder",
    100_000: "helium",
    150_000: "gpt_oss openai_privacy_filter",
    160_000: "gte modernbert modernbert-decoder",
    500_000: """
        bitnet blt blt_global_transformer blt_local_decoder blt_local_encoder cohere csm
        csm_depth_decoder_model ernie4_5 ernie4_5_moe evolla exaone flex_olmo llama4_text
        mllama_text_model muse_glimmer_assistant olmo3 paddleocr_vl_text param2moe qwen3_vl_moe_text
        qwen3_vl_text
        """,
    1_000_000: """
        cwm emu3_text_model ergo gemma3_text gemma3n_text lfm2 lfm2_moe lfm3 liquid_codec_decoder
        liquid_codec_encoder minimax mixtral phimoe qwen2_5_omni_talker qwen2_5_omni_text
        qwen2_5_vl_text qwen2_vl_text qwen3_omni_moe_text solar_open t5gemma2_decoder t5gemma2_text
        """,
    2_000_000: "smollm3",
    5_000_000: "minicpm5_moe minimax_m2 minimax_m3_vl_text molmo3_text",
    6_000_000: "bailing_hybrid",
    8_000_000: "sarvam_moe",
    10_000_000: "longcat_flash",
    11_158_840: "hy_v3",
    12_000_000: "apertus apertus1p5_text",
    80_000_000: "dots3_note_text",
    100_000_000: "cosmos3_edge_text",
}  # fmt: skip

# Open families whose own code has a base of 10,000. Any other must state its base.
OPEN_WITH_BASE_10000 = """
    RefinedWeb RefinedWebModel baichuan chatglm internlm internlm2 minicpm phi-msft qwen
    """

# These rotate only partial_rotary_factor of a head. The others ignore that key unless scaled.
PARTIAL = """
    bamba cohere_asr_v2_decoder deepseek_v4 diffusion_gemma_text dots3_note_audio_encoder
    dots3_note_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text glm_image_text
    glm_ocr_text glmasr_encoder gpt_neox gpt_neox_japanese laguna mellum mimo_v2_flash minimax_m2
    minimax_m3_vl_text moonshine moonshine_streaming nemotron nemotron3_5_transcribe_asr_audio
    nemotron3_5_transcribe_word_timestamp nemotron3_diarization_audio neomme param2moe persimmon phi
    phi3 phi4_multimodal qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text
    qwen4_text recurrent_gemma sarvam_moe solar_open stablelm step3p5 zaya
    """

# Without a head_dim here or in the config, it is hidden_size / num_attention_heads.
DEFAULTS: list[tuple[dict[str, Any], str]] = [
    ({"head_dim": 64}, """
        gpt_oss liquid_codec_decoder liquid_codec_encoder longcat_flash muse_spark_text neomme
        neucodec openai_privacy_filter param2moe qwen2_5_omni_dit sarvam_moe
        voxtral_realtime_encoder xcodec2
        """),
    ({"head_dim": 80}, "timesfm2_5"),
    ({"head_dim": 128}, """
        afmoe beam cohere2_moe cohere_asr_v2_decoder cosmos3_edge_text cwm dia_decoder dia_encoder
        ernie4_5 flint glm glm4 helium higgs_audio_v2 hrm_text hy_v3 internlm3 iquestcoder kolibri1
        kolibri1_1 laguna lara_mini lfm3 llama4_text mellum minicpm5_moe minimax_m2
        minimax_m3_vl_text ministral3 molmo2_text molmo3_text muse_glimmer_assistant
        muse_glimmer_text paddleocr_vl_text pe_audio_encoder pe_audio_video_encoder pe_video_encoder
        qwen2_5_omni_talker qwen3 qwen3_omni_moe_talker_code_predictor qwen3_vl_text seed_oss
        solar_open step3p5 zaya
        """),
    ({"head_dim": 192}, "mimo_v2_flash"),
    ({"head_dim": 256}, """
        diffusion_gemma_text dory dots3_note_text embedding_gemma2_text gemma gemma2 gemma3_text
        gemma3n_text gemma4_text gemma4_unified_text qwen3_5_moe_text qwen3_5_text qwen3_next
        qwen4_exp_text qwen4_moe_text qwen4_text t5_gemma_module t5gemma2_decoder t5gemma2_text
        vaultgemma
        """),
    ({"head_dim": 512}, "deepseek_v4"),
    ({"rotary_pct": 0.25}, "gpt_neox"),
    ({"partial_rotary_factor": 0.25}, "qwen3_5_moe_text qwen3_5_text qwen3_next stablelm"),
    ({"partial_rotary_factor": 0.5}, """
        dots3_note_audio_encoder glm glm4 glm4_moe glm4v_moe_text glmasr_encoder nemotron persimmon
        phi recurrent_gemma
        """),
    ({"partial_rotary_factor": 0.9}, "moonshine"),
    ({"kv_channels": 128}, "jetmoe"),
    ({"qk_rope_head_dim": 32}, "axk2 minicpm3"),
    ({"qk_rope_head_dim": 64}, """
        axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite
        glm_moe_dsa hy_v4 hy_v4_vl_text longcat_flash mistral4 sarvam_mla youtu
        """),
    ({"qk_nope_head_dim": 64}, "mistral4"),
    ({"rotary_dim": 64}, "codegen gptj"),
    ({"global_head_dim": 512}, """
        diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text
        """),
    ({"hidden_size": 4096, "num_attention_heads": 32}, """
        granite llama mistral mllama_text_model qwen2
        """),
    ({"max_position_embeddings": 131_072}, "gemma3_text t5gemma2_decoder t5gemma2_text"),
    ({"max_position_embeddings": 32_768}, "gemma3n_text"),
    ({"rope_local_base_freq": 1e4}, "gemma3_text gemma3n_text t5gemma2_decoder t5gemma2_text"),
    ({"global_rope_theta": 160_000, "local_rope_theta": 1e4}, "modernbert modernbert-decoder"),
    ({"compress_rope_theta": 160_000}, "deepseek_v4"),
    ({"swa_rope_theta": 50_000, "swa_head_dim": 256, "swa_qk_nope_head_dim": 192}, """
        dots3_note_text
        """),
    ({"num_hidden_layers": 48, "no_rope_layer_interval": 4, "attention_chunk_size": 8192}, """
        llama4_text
        """),
    ({"num_hidden_layers": 36, "no_rope_layer_interval": 4}, "smollm3"),
    ({"num_hidden_layers": 52}, "muse_glimmer_text"),
    ({"num_hidden_layers": 62}, "muse_spark_text"),
    ({"num_hidden_layers": 36}, "molmo2_text"),
    ({"sliding_window": 4096}, "cohere2 cohere2_moe exaone4 exaone_moe flint"),
    ({"use_dynamic_ntk": True, "seq_length": 8192}, "qwen"),
    ({"alibi": False}, "falcon"),
    ({"use_mem_rope": False}, "zamba2"),
    ({"position_embedding_type": "absolute"}, "esm granitemoehybrid"),
    ({"position_embeddings_type": "relative"}, "seamless_m4t wav2vec2-bert wav2vec2-conformer"),
]  # fmt: skip

# Their code overwrites the config's head_dim.
IGNORE_HEAD_DIM = """
    axk2 bailing_hybrid deepseek_ocr2_text deepseek_v2 deepseek_v32 dots3_note_audio_encoder
    glm_moe_dsa hy_v4 hy_v4_vl_text minicpm3 sarvam_mla unlimited_ocr_text
    """

# Keys whose null transformers takes otherwise than their absence, and the model was not trained so.
NEVER_NULL = {
    "head_dim": "axk1 deepseek_v3 youtu",
    "attention_head_dim": "zamba2",
    "per_layer_config": """
        diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text
        """,
}

# The rope_parameters of a config that has none.
PARAMETERS: list[tuple[dict[str, Any], str]] = [
    (
        {
            "full_attention": {
                "rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25
            },
            "sliding_attention": {"rope_theta": 1e4},
        },
        "diffusion_gemma_text gemma4_text gemma4_unified_text",
    ),
    (
        {
            "full_attention": {"rope_theta": 5e6, "partial_rotary_factor": 0.334},
            "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 0.334},
        },
        "mimo_v2_flash",
    ),
]  # fmt: skip

# These too fill in more than a base, but their published configs state it.
NEED_PARAMETERS = """
    apertus apertus1p5_text beam cohere_compass_text cosmos3_edge_text cwm dory
    embedding_gemma2_text gpt_oss higgs_audio_v2 laguna lfm3 liquid_codec_decoder
    liquid_codec_encoder mellum ministral3 mistral4 moonshine_streaming muse_spark_text
    nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp neomme
    openai_privacy_filter zaya
    """

# Their rope_parameters have an entry for each layer type.
BY_LAYER_TYPE = """
    beam deepseek_v4 diffusion_gemma_text dory dots3_note_text embedding_gemma2_text gemma3_text
    gemma3n_text gemma4_text gemma4_unified_text laguna lfm3 liquid_codec_decoder
    liquid_codec_encoder mellum mimo_v2_flash modernbert modernbert-decoder neomme olmo3 step3p5
    t5gemma2_decoder t5gemma2_text ultrabert zaya
    """

# In these, what an entry leaves out depends on its layer type or its scaling.
NEED_IN_EACH_ENTRY = {"rope_theta": "neomme", "partial_rotary_factor": "mimo_v2_flash neomme"}

# Their code knows no scaling, and no rope_parameters.
UNSCALED = """
    baichuan chatglm codegen esm gptj qwen roformer seamless_m4t wav2vec2-bert wav2vec2-conformer
    """

# Their code orders, counts or learns the frequencies in a way that the config does not state.
OWN_FREQUENCIES = """
    clvp_encoder efficientloftr ernie4_5_vl_moe_text esmfold2 lightglue mistral_large4_text
    """

# Of their attention layers, only those with a sliding window rotate.
ONLY_SLIDING = """
    afmoe cohere2 cohere2_moe exaone4 exaone_moe flint kolibri1 kolibri1_1 lara_mini
    """

# Families without a rotary embedding, whatever keys their configs carry.
UNROTATED = """
    aimv2_text_model albert align_text_model altclip_text_model audioflamingo3_encoder bart beit
    bert bert-generation big_bird biogpt blip_2_qformer blip_text_model bloom bridgetower_text_model
    bros camembert canary_decoder canine chinese_clip_text_model clap_text_model clip_text_model
    clipseg_text_model clvp_decoder cohere_asr convbert cpmant ctrl d_fine data2vec-audio
    data2vec-text deberta deberta-v2 decision_transformer deimv2 distilbert dpr edgetam_mask_decoder
    edgetam_video_mask_decoder electra emu3_vqgan ernie falcon_mamba flava_image_model
    flava_multimodal_model flava_text_model fun_asr_nano_encoder funnel gemma4_audio git
    glm5_next_text gpt-sw3 gpt2 gpt_bigcode gpt_neo granite_speech5_encoder granite_speech_encoder
    granite_speech_plus_encoder groupvit_text_model hubert ibert imagegpt inkling2_loop_text
    inkling2_text inkling_text instructblip_qformer instructblipvideo_qformer jamba kimi_linear
    kosmos_2_5_vision_model layoutlm layoutlmv2 layoutlmv3 layoutxlm lilt longformer longt5 luke
    lxmert mamba mamba2 markuplm megatron-bert metaclip_2_text_model mobilebert molmo2_adapter
    molmo3_adapter moonshine_streaming_encoder moshi_depth moss_transcribe_diarize_audio mpnet mpt
    mra mt5 musicgen_decoder musicgen_melody_decoder nemotron_asr_streaming_encoder nemotron_h
    nystromformer omniasr_audio openai-gpt opt ovis2_vision owlv2_text_model owlvit_text_model
    parakeet_encoder patchtst phi4_multimodal_audio pix2struct_text_model pix2struct_vision_model
    pop2piano pp_ocrv5_mobile_rec pp_ocrv5_server_rec pp_ocrv6_small_rec reformer rembert roberta
    roberta-prelayernorm roc_bert rwkv sam2_hiera_det_model sam2_mask_decoder
    sam2_video_mask_decoder sam3_detr_decoder sam3_detr_encoder sam3_geometry_encoder
    sam3_lite_text_detr_decoder sam3_lite_text_detr_encoder sam3_lite_text_geometry_encoder
    sam3_lite_text_mask_decoder sam3_lite_text_text_model sam3_mask_decoder
    sam3_tracker_mask_decoder sam3_tracker_video_mask_decoder sam_hq_mask_decoder sam_mask_decoder
    sew sew-d siglip2_text_model siglip_text_model splinter squeezebert superglue
    switch_transformers t5 tapas timesfm tipsv2_text_model tvp udop umt5 unispeech unispeech-sat
    videoprism_text_model videoprism_vision_model vilt visual_bert vits vivit voxtral_encoder
    wav2vec2 wavlm weathernext2 whisper xclip_text_model xglm xlm-roberta xlm-roberta-xl xlnet xlstm
    xmod yoso zamba
    """

# The family of a text_config that names none, where that is not the parent's name and "_text".
TEXT_FAMILIES = {
    "cohere2": "aya_vision cohere2_vision",
    "deepseek_v3": "kimi_k25",
    "emu3_text_model": "emu3",
    "exaone4": "exaone4_5",
    "gemma": "paligemma",
    "gemma3_text": "shieldgemma2",
    "gemma4_unified_text": "gemma4_unified_assistant",
    "glm4v_text": "glm46v glmga",
    "granite": "granite_speech granite_speech_plus",
    "hyperclovax": "hyperclovax_vision_v2",
    "lfm2": "lfm2_vl",
    "lfm3": "lfm3_vl",
    "llama": """
        deepseek_vl deepseek_vl_hybrid glmasr idefics3 janus llava llava_next llava_next_video
        omniasr perception_lm smolvlm video_llava vipllava voxtral
        """,
    "mistral": "idefics2 mistral3",
    "mllama_text_model": "mllama",
    "modernbert": "modernvbert pe_audio pe_audio_video pe_video",
    "persimmon": "fuyu",
    "qwen2": """
        audioflamingo3 fast_vlm got_ocr2 internvl llava_onevision musicflamingo ovis2
        pp_chart2table qwen2_audio vibevoice vibevoice_asr video_llama_3
        """,
    "qwen2_5_omni_text": "qwen2_5_omni_thinker",
    "qwen3": """
        fun_asr_nano lighton_ocr llava_onevision1_5 moss_transcribe_diarize ovis2_5 qianfan_ocr
        qwen3_asr
        """,
    "qwen3_5_text": "jev minicpm_ocr minicpmv4_6 minicpmv4_7",
    "qwen3_omni_moe_text": "qwen3_omni_moe_thinker",
    "qwen3_vl_text": "cosmos3_omni",
    "step3p5": "step3p7",
    "t5gemma2_text": "t5gemma2_encoder",
    "ultrabert": "ultravbert",
}

# What a parent fills into its text_config.
TEXT_DEFAULTS: list[tuple[dict[str, Any], str]] = [
    ({"head_dim": 128, "max_position_embeddings": 131_072}, "voxtral voxtral_realtime"),
    ({"rope_theta": 1e8}, "voxtral"),
    ({"rope_theta": 1e6}, "voxtral_realtime"),
    ({"hidden_size": 1024, "num_attention_heads": 16}, "pe_audio pe_audio_video pe_video"),
    ({"hidden_size": 2048, "num_attention_heads": 16, "max_position_embeddings": 8192}, "glmasr"),
    ({"rope_parameters": {"rope_theta": 1e4}}, "glmasr"),
]
