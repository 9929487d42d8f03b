"""A random SAM 2 that is small enough for tests."""

import torch


def save_tiny_segmenter(folder):
    import transformers

    widths = [8, 16, 32, 64]
    hiera = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": widths,
        "blocks_per_stage": [1] * 4,
    }
    hiera |= {
        "num_attention_heads_per_stage": [1] * 4,
        "global_attention_blocks": [],
        "window_size_per_stage": [8, 4, 4, 2],
    }
    config = transformers.Sam2VideoConfig(
        vision_config={"backbone_config": hiera, "backbone_channel_list": widths[::-1], "fpn_hidden_size": 128},
        prompt_encoder_config={"hidden_size": 128},
        mask_decoder_config={"hidden_size": 128, "mlp_dim": 16, "num_attention_heads": 1, "iou_head_hidden_dim": 8},
        num_maskmem=3,
        max_object_pointers_in_encoder=4,
        memory_attention_hidden_size=128,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=16,
        memory_encoder_hidden_size=128,
        mask_downsampler_embed_dim=128,
        memory_encoder_output_channels=64,
        memory_fuser_num_layers=1,
        memory_fuser_embed_dim=128,
        memory_fuser_intermediate_dim=16,
        initializer_range=0.2,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.Sam2VideoModel(config)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.data.fill_(100)  # the object is always in sight
    model.save_pretrained(folder)
    return folder
