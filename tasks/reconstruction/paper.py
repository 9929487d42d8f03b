"""--preset paper: 3D-Fauna as its authors released it. docs/reconstruction.md compares the two, row by row."""

from typing import Any

from tasks.reconstruction.losses import PAPER_WEIGHTS
from tasks.reconstruction.model.config import PAPER_MODEL
from tasks.reconstruction.model.stages import PAPER_STAGES

PAPER: dict[str, Any] = {
    "model": PAPER_MODEL,
    "stages": PAPER_STAGES,
    "loss": PAPER_WEIGHTS,
    "published_losses": True,
    "clips": {"window": 1, "color_jitter": 0.0, "facing": "unknown"},
    "max_steps": 900_000,
    "batch_size": 6,
    "learning_rate": 1e-4,
    "field_lr_scale": 10.0,
    "schedule": "constant",
    "warmup": 0.0,
    "max_grad_norm": 0.0,
    "val_samples": 8000,
    "eval_every": 10_000,
    "save_every": 5000,
}
