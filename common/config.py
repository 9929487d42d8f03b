"""The options that every script has."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from common.errors import UserError
from common.sources import spread


def without_part(path: Path) -> Path:
    """A task may let PATH:part name a part of a data set."""
    return path if path.exists() else path.with_name(path.name.rpartition(":")[0] or path.name)


def locatable(path: Path) -> bool:
    return without_part(path).exists()


@dataclass(frozen=True)
class History:
    """How a run that was continued under other options joins on to its earlier parts."""

    ends: Sequence[tuple[int, int]] = ()  # each earlier part's last step, and the length that it was planned for
    batch_shift: int = 0  # keeps the place in the data when the batch size has changed
    rate_from: int = 0  # the step at which a new learning rate was given
    bridge: tuple[int, float] | None = None  # a step and the rate before it, which eases into a changed schedule


@dataclass
class BaseConfig:
    task: ClassVar[str] = ""
    # Options that may change when a run is resumed, since the trained weights do not depend on them.
    free_options: ClassVar[tuple[str, ...]] = (
        *("preset", "output_dir", "gradient_accumulation_steps", "num_workers", "compile", "cudnn_benchmark"),
        *("log_every", "eval_every", "histogram_every", "save_every", "save_minutes", "keep_checkpoints"),
        *("keep_every", "max_bad_steps", "timeout_minutes", "report_to", "note", "best_metric", "picture_every"),
        "val_samples",
    )
    # Options that describe the training files. `eval` and `predict` on other files do not inherit them.
    data_options: ClassVar[tuple[str, ...]] = ()
    # Options that name input files. A resume checks their content, and accepts that they have moved.
    input_options: ClassVar[tuple[str, ...]] = ("data", "val_data")
    # Not options: parsing notes which ones the user gave, and `Run` how the run was continued.
    given_options = frozenset[str]()
    continuation = History()

    mode: Literal["train", "eval", "predict", "check"] = "train"
    """`check` reads the data, says what it found, skipped and doubts, and draws labelled samples."""
    data: tuple[Path, ...] = ()
    """Data as you have it; the format is detected. Without it: generated demo data."""
    val_data: tuple[str, ...] = ()
    """Validation sets, each [NAME=]PATH. Without it: the data's own split, or else a held-out part."""
    output_dir: Path | None = None
    """Default: runs/<task> to train, runs/<task>/<mode> otherwise."""
    preset: Literal["quick", "paper"] = "quick"
    """`quick` learns in minutes on a CPU; `paper` is the full-size recipe for GPUs."""
    config: Path | None = None
    """A YAML file of options. It overrides the preset, and flags override it."""
    checkpoint: Path | None = None
    """A run folder, checkpoint folder or weights file: to resume from, evaluate or predict with."""
    init_from: Path | None = None
    """Start from these weights, with a new optimizer at step 0."""
    continue_from: Path | None = None
    """Go on from this run or checkpoint under changed options, such as more steps, another rate or other data."""
    backbone_weights: str = "auto"
    """A hub name, a .safetensors file or `none`. `auto` is ImageNet weights on real data and none on the demo."""

    max_steps: int = 1000
    """Optimizer updates. Schedules are shares of the run, so they follow its length."""
    epochs: float | None = None
    """The run's length in passes over the data, in place of max_steps."""
    batch_size: int = 12
    """Samples per update, over all processes and micro-batches."""
    gradient_accumulation_steps: int = 1
    """Micro-batches that each process splits its share of the batch into."""
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """`sgd` has a momentum of 0.9. `muon` is Muon for filters and matrices, and AdamW for the rest."""
    learning_rate: float = 1e-3
    """The peak rate."""
    backbone_lr_scale: float = 1.0
    """The backbone's rate as a multiple of learning_rate."""
    weight_decay: float = 0.01
    """On matrices and filters only."""
    schedule: Literal["one_cycle", "cosine", "step", "exponential", "constant"] = "one_cycle"
    """How the rate falls after the warm-up. `one_cycle` is a straight line to zero."""
    warmup: float = 0.01
    """Share of the run over which the rate rises from 1/25 of its peak."""
    lr_decay: float = 0.1
    """Factor on the rate at each milestone (`step`), or over the whole run (`exponential`)."""
    lr_milestones: tuple[float, ...] = (0.6, 0.85)
    """Shares of the run at which the `step` schedule lowers the rate."""
    max_grad_norm: float = 10.0
    """Clip gradients to this norm; 0 for no clipping."""
    ema_decay: float = 0.0
    """Above 0: keep a moving average of the weights, and evaluate and export that."""
    reset_optimizer_every: int = 0
    """Clear the optimizer's moments every so many steps; 0 for never."""
    reset_optimizer_until: int | None = None
    """The last step at which they are cleared."""
    max_bad_steps: int = 20
    """Stop after this many non-finite updates in a row."""
    seed: int = 0
    """Decides the first weights, the order of the data and the augmentation."""

    mixed_precision: Literal["no", "bf16", "fp16"] = "no"
    """bf16 also works on a CPU; fp16 needs a GPU."""
    fp16_initial_scale: float = 65536.0
    """The loss scale that fp16 starts from."""
    tf32: bool = True
    """Allow TensorFloat-32 on NVIDIA GPUs."""
    cudnn_benchmark: bool = True
    """Let cuDNN time its algorithms and take the fastest."""
    compile: bool = False
    """Train through torch.compile. Checkpoints load with or without it."""
    num_workers: int = 0
    """Loader processes per rank. The run is the same with any number. Default on a GPU: by the cores, up to 8."""
    timeout_minutes: float = 30.0
    """End the job when a process makes no progress for this long; 0 for never."""

    log_every: int = 25
    """Steps between lines of metrics.jsonl. Any *_every option at 0 means only at the end."""
    eval_every: int = 500
    """Steps between evaluations."""
    val_samples: int = 0
    """In training, score an even, fixed sample of at most this many from each validation set; 0 for all."""
    picture_every: int | None = None
    """Steps between pictures. Default: eval_every."""
    histogram_every: int = 0
    """Steps between histograms of weights and gradients; 0 for none."""
    best_metric: tuple[str, ...] = ()
    """Metrics to keep the best weights for, each NAME:min or NAME:max. loss/total is the validation loss."""
    save_every: int = 500
    """Steps between checkpoints."""
    save_minutes: float = 10.0
    """Also save when the last checkpoint is this old; 0 for never."""
    keep_checkpoints: int = 3
    """How many of the newest to keep; 0 keeps all."""
    keep_every: int = 0
    """Also keep for good the checkpoints whose step is a multiple of this."""
    stop_after: int | None = None
    """Save and leave after this many more steps, with the schedule unchanged."""
    stop_after_minutes: float | None = None
    """Save and leave after this long."""
    report_to: tuple[Literal["tensorboard", "wandb", "none"], ...] = ("tensorboard",)
    """Trackers. metrics.jsonl and curves.png are always written."""
    note: str = ""
    """Free text, kept in run.json."""
    dry_run: bool = False
    """Take every code path in a few steps and leave no run behind."""
    overfit: int = 0
    """Train and score on this many fixed samples, unaugmented. A sound model soon fits them."""
    debug: bool = False
    """No loader workers, compiler, watchdog or signal handlers, and autograd's anomaly detection on."""
    profile: bool = False
    """Profile a few steps: a table and a trace per rank, under profile/."""
    overwrite: bool = False
    """Remove what an earlier run wrote in output_dir, and start afresh."""

    @property
    def folder(self) -> Path:
        """`output_dir`, or its default."""
        return Path(self.output_dir or self.default_folder() / ("" if self.mode == "train" else self.mode))

    def default_folder(self) -> Path:
        """runs/depth for train_depth.py."""
        script = getattr(sys.modules.get(type(self).__module__), "__file__", self.task or "notebook")
        return Path("runs") / Path(script).stem.removeprefix("train_")

    def progress(self, step: int, done: bool = False) -> float:
        """The share of the run that lies before `step`, or is `done` with it. --continue_from never sets it back."""
        return max((at + done) / length for at, length in [(step, self.max_steps), *self.continuation.ends])

    def due(self, step: int, every: int) -> bool:
        return step == self.max_steps or (every > 0 and step % every == 0)

    def val_indices(self, size: int) -> Sequence[int]:
        """The samples of a validation set that are scored."""
        return spread(range(size), self.val_samples) if self.mode == "train" and self.val_samples else range(size)

    def val_note(self, size: int) -> str:
        """What the protocol of a set's scores must end in."""
        count = len(self.val_indices(size))
        return f"; an even sample of {count} of {size}" if count < size else ""

    @property
    def val_paths(self) -> dict[str, Path]:
        """`val_data` by name. A lone unnamed set is `val`; several are named after their files or folders."""
        paths: dict[str, Path] = {}
        for entry in map(str, self.val_data):
            named = re.fullmatch(r"(\w[\w.-]*)=(.+)", entry)
            if named and not Path(entry).exists():
                name, path = named[1], Path(named[2])
                if name in paths:
                    raise UserError(f"Two validation sets are called {name}. Give each its own NAME=PATH.")
            else:
                path = Path(entry)
                name = stem = "val" if len(self.val_data) == 1 else re.sub(r"\W", "_", path.resolve().stem) or "val"
                while name in paths:
                    name = f"{stem}_{len(paths) + 1}" if name == stem else f"{name}_"
            paths[name] = path.expanduser()
        return paths

    @staticmethod
    def present_flags(words: list[str]) -> list[str]:
        """A Config that has renamed an option translates the command line here, and stored or YAML options below."""
        return words

    @staticmethod
    def present_options(options: dict[str, Any]) -> dict[str, Any]:
        return options

    def resolve(self) -> None:
        """Make the paths absolute, and settle the options that follow from others."""
        self.output_dir = self.folder
        self.data = tuple(Path(path).expanduser().resolve() for path in self.data)
        self.val_data = tuple(f"{name}={path.resolve()}" for name, path in self.val_paths.items())
        for name in ("checkpoint", "init_from", "continue_from"):
            setattr(self, name, getattr(self, name) and Path(getattr(self, name)))
        backbone = str(getattr(getattr(self, "model", None), "backbone", ""))
        from_elsewhere = "/" in backbone or Path(backbone, "config.json").is_file()  # it is wanted for its weights
        if self.backbone_weights == "auto" and self.mode == "train" and not (self.data or from_elsewhere):
            self.backbone_weights = "none"

    def require_at_least(self, minimum: float, *names: str) -> None:
        for name in names:
            value: object = self
            for part in name.split("."):
                value = getattr(value, part)
            numbers: Any = value if isinstance(value, tuple) else () if value is None else (value,)
            if not all(minimum <= number < float("inf") for number in numbers):
                raise UserError(f"--{name} must be at least {minimum} and finite, not {value}.")

    def validate(self) -> None:
        """Refuse values that cannot work. A script's Config extends this for its own options."""
        self.require_at_least(1, "max_steps", "batch_size", "gradient_accumulation_steps", "max_bad_steps")
        self.require_at_least(1, "stop_after", "fp16_initial_scale")
        self.require_at_least(1e-12, "epochs", "learning_rate", "lr_decay")
        self.require_at_least(0, "timeout_minutes", "overfit", "picture_every", "val_samples")
        self.require_at_least(0, "backbone_lr_scale", "weight_decay", "max_grad_norm", "seed", "num_workers")
        self.require_at_least(0, "log_every", "eval_every", "histogram_every", "reset_optimizer_every")
        self.require_at_least(0, "save_every", "save_minutes", "keep_checkpoints", "keep_every", "stop_after_minutes")
        for name, limit in (("ema_decay", 1), ("warmup", 1), ("seed", 2**32)):
            if not 0 <= getattr(self, name) < limit:
                raise UserError(f"--{name} must be at least 0 and below {limit}, not {getattr(self, name)}.")
        for entry in self.best_metric:
            if not re.fullmatch(r".+:(min|max)", entry):
                raise UserError(f"--best_metric {entry} needs a direction, as in {entry}:min or {entry}:max.")
        output = self.folder.resolve()
        for path in (*self.data, *self.val_paths.values()):
            if not locatable(path):
                raise UserError(f"The data path {path} does not exist. Check --data and --val_data.")
            # Predictions are named after their inputs, so among a data set's files they could replace one.
            among_inputs = self.mode == "predict" and output.is_relative_to(path.resolve()) and any(output.glob("*"))
            if among_inputs or output == path.resolve():
                raise UserError(f"--output_dir {output} holds input, which is never written to. Choose another.")
