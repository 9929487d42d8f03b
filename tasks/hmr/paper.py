"""--preset paper: JOTR as its authors released it, but for what is gated. docs/hmr.md compares the two."""

from typing import Any

PAPER: dict[str, Any] = {
    "model": {
        "network": "jotr",
        "crop_size": 256,
        "backbone": "resnet50",
        "stages": 4,
        "frozen_stages": 0,
        "statistics": "synced",
        "guide_stage": 0,
        "width": 256,
        "heads": 8,
        "expansion": 8,
        "depth_bins": 8,
        "encoder_layers": 2,
        "decoder_layers": 4,
        "dropout": 0.1,
    },
    "finder": {"model": "none"},
    # The samples.
    "read": {"frame_stride": 5, "min_keypoints": 1, "wild_shapes": "zero"},
    "share_2d": 0.5,
    "generated_poses": 0.0,
    "stock": "everyday",
    "crop": {"camera": "flat", "margin": "random", "follows": "detections"},
    "augment": {"scale": 0.25, "rotation": 30.0, "colour": 0.2, "box_noise": 0.0},
    "guide_noise": {"clean": 0.0, "faceless": 0.0, "errors": "posefix"},
    "blank_guides": 0.0,
    # The losses. The original measures places in 0..1 and keypoints in 64 cells, where ours run from -1 to 1.
    "loss": {
        "located": 0.5,
        "located_fit": 0.5,
        "pose": 1.0,
        "shape": 1.0,
        "keypoints": 4.0,
        "joints": 5.0,
        "spotter": 0.0,
        "prior": 0.02,  # in place of VPoser
        "joint_contrast": 0.1,
        "background_contrast": 0.1,
    },
    "objective": {
        "pose": "axis_angles",
        "mean_over": "all",
        "pelvis": "between_hips",
        "priors": "pose",
        "pairs": "drawn",
    },
    # The first stage takes 18 epochs.
    "epochs": 20,
    "batch_size": 128,  # 32 on each of four GPUs
    "fp16_initial_scale": 1024.0,  # with --mixed_precision fp16, as the authors trained
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "backbone_lr_scale": 1.0,
    "weight_decay": 1e-4,
    "warmup": 0.0,
    "max_grad_norm": 0.0,
    # The second adds the contrast, at half the rate and with a new optimizer.
    "contrast_start": 0.9,
    "contrast_restart": True,
    "schedule": "step",
    "lr_milestones": (0.9,),
    "lr_decay": 0.5,
    # Housekeeping.
    "refine_steps": 0,
    "eval_every": 2000,
    "save_every": 2000,
    "val_samples": 40_000,  # leaves 3DPW's test set whole
}
