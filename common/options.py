"""From the command line to a Config: the preset, then a checkpoint's options, then YAML, then flags."""

import dataclasses
import difflib
import json
import logging
import os
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import tyro
import yaml

from common.config import BaseConfig, locatable
from common.errors import UserError
from common.weights import read_header

log = logging.getLogger("quartet")
C = TypeVar("C", bound=BaseConfig)
Options = Mapping[str, Any]

# These steer one command. Stored with a run, they would make `--config config.yaml` stop early or wipe a folder.
ONE_OFF = ("mode", "config", "checkpoint", "stop_after", "stop_after_minutes", "dry_run", "profile", "overwrite")
DRY_RUN = {"max_steps": 8, "epochs": None, "log_every": 2, "eval_every": 0, "save_every": 4, "histogram_every": 8}


def parse_config(config_class: type[C], presets: Mapping[str, Options], args: Sequence[str] | None = None) -> C:
    """Resolve the options. `presets` has `paper`, and may have `demo`, which changes `quick` when there is no data."""
    args = list(sys.argv[1:] if args is None else args)
    script = sys.modules.get(config_class.__module__)

    def with_flags(cfg: C) -> C:
        about = getattr(script, "__doc__", None)
        return tyro.cli(config_class, default=cfg, args=args, use_underscores=True, description=about)

    flags = with_flags(config_class())
    from_file = read_yaml(flags.config) if flags.config else {}
    given = {*from_file, *(arg[2:].split("=")[0].replace("-", "_") for arg in args if arg.startswith("--"))}
    asked = with_flags(apply_options(config_class(), from_file, flags.config))

    runs = Path("runs") / Path(getattr(script, "__file__", config_class.task)).stem.removeprefix("train_")
    checkpoint = asked.checkpoint
    if asked.mode in ("eval", "predict") and checkpoint is None:
        if not (runs / "run.json").exists():
            raise UserError(f"--mode {asked.mode} needs --checkpoint: a run folder, checkpoint folder or weights file.")
        checkpoint = runs

    cfg = apply_options(config_class(), presets.get(asked.preset, {}), "the preset")
    if checkpoint is not None:
        stored = dict(read_header(checkpoint, config_class.task)["config"])
        if asked.mode != "train" and given & {"data", "val_data"}:
            named = stored_options(asked)
            same = (named["data"], named["val_data"]) == (stored["data"], stored["val_data"])
            if same and asked.mode == "eval":
                given -= {"data"}  # the training command again: score its validation sets, not what it was trained on
            elif not same:
                defaults = stored_options(config_class())
                for name in config_class.data_options:
                    if stored.pop(name, defaults[name]) != defaults[name] and not any(
                        g.startswith(name) for g in given
                    ):
                        log.warning(f"The run's --{name} options describe its own data, and are not applied to this.")
                stored |= {"data": [], "val_data": []}
        cfg = apply_options(cfg, stored, checkpoint)
    elif asked.preset == "quick" and not asked.data:
        cfg = apply_options(cfg, presets.get("demo", {}), "the demo preset")
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        cfg = apply_options(cfg, {"mixed_precision": os.environ["ACCELERATE_MIXED_PRECISION"]}, "accelerate launch")
    cfg = with_flags(apply_options(cfg, from_file, flags.config))

    cfg.checkpoint = checkpoint
    if flags.epochs is None and "max_steps" in given:
        flagged = any(arg.replace("-", "_").startswith("__max_steps") for arg in args)
        cfg.epochs = cfg.epochs if from_file.get("epochs") and not flagged else None
    if cfg.backbone_weights == "auto" and not cfg.data and cfg.mode == "train":
        cfg.backbone_weights = "none"
    if cfg.mode == "eval" and "data" in given and not cfg.val_data:
        cfg.val_data = tuple(map(str, cfg.data))
    if cfg.mode == "predict" and "data" not in given and cfg.val_data:
        cfg.data = tuple(cfg.val_paths.values())
    if cfg.output_dir is None:
        cfg.output_dir = runs / cfg.mode if cfg.mode != "train" else _run_folder_of(checkpoint) or runs
    if cfg.dry_run and cfg.mode == "train":
        cfg = apply_options(cfg, {**DRY_RUN, "checkpoint": None, "init_from": cfg.init_from or checkpoint}, "dry run")
    cfg.data = tuple(path.expanduser().resolve() for path in cfg.data)
    cfg.val_data = tuple(f"{name}={path.resolve()}" for name, path in cfg.val_paths.items())
    if cfg.mode in ("eval", "predict") and cfg.val_data and "data" not in given:
        cfg.data = tuple(path for path in cfg.data if locatable(path))  # the training data is not needed
    cfg.validate()
    return cfg


def _run_folder_of(checkpoint: Path | None) -> Path | None:
    places = (checkpoint, checkpoint.absolute().parent.parent) if checkpoint else ()
    return next((place for place in places if (place / "run.json").exists()), None)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        options = yaml.safe_load(text.expandtabs(4))
    except (OSError, UnicodeDecodeError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read --config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict | None):
        raise UserError(f"{path} must hold lines of `option: value`.")
    return {str(key).replace("-", "_"): value for key, value in (options or {}).items()}


def apply_options(cfg: Any, options: Options, source: object) -> Any:
    """A copy of a dataclass with `options` set. Groups are nested mappings or dotted names."""
    hints = typing.get_type_hints(type(cfg))
    names = [field.name for field in dataclasses.fields(cfg)]
    for key, value in options.items():
        name, _, inner = str(key).partition(".")
        if name not in names or (inner and not dataclasses.is_dataclass(hints[name])):
            nearest = difflib.get_close_matches(name, names, n=1)
            raise UserError(f"{source}: unknown option {key}." + (f" Did you mean {nearest[0]}?" if nearest else ""))
        if dataclasses.is_dataclass(hints[name]) and (inner or isinstance(value, Mapping)):
            value = apply_options(getattr(cfg, name), {inner: value} if inner else value, source)
        else:
            try:
                value = _convert(value, hints[name])
            except (TypeError, ValueError, OverflowError):
                kind = hints[name].__name__ if isinstance(hints[name], type) else str(hints[name])
                raise UserError(
                    f"{source}: {key} cannot be {value!r}; it takes {kind.replace('typing.', '')}."
                ) from None
        cfg = dataclasses.replace(cfg, **{name: value})
    return cfg


def _convert(value: Any, kind: Any) -> Any:
    """A YAML value as the type `kind`. YAML reads 1e-4 as text and a bare `no` as false."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if type(None) in parts and value in (None, "None"):
            return None
        for part in parts:
            try:
                return _convert(value, part)
            except (TypeError, ValueError):
                continue
    elif origin is Literal:
        if (choice := "no" if value is False else value) in parts:
            return choice
    elif origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        kinds = [parts[0]] * len(items) if origin is list or parts[-1] is ... else parts
        return origin(_convert(item, part) for item, part in zip(items, kinds, strict=True))
    elif isinstance(value, bool) or kind is bool:
        if isinstance(value, bool) and kind is bool:
            return value
    elif kind is int:
        if float(value).is_integer():
            return value if isinstance(value, int) else int(float(value))
    elif kind in (float, str, Path) and not isinstance(value, list | dict | None):
        return Path(str(value)).expanduser() if kind is Path else kind(value)
    raise ValueError(value)


def stored_options(cfg: BaseConfig) -> dict[str, Any]:
    """The options as plain JSON values, as a run keeps them."""
    options = {key: value for key, value in dataclasses.asdict(cfg).items() if key not in (*ONE_OFF, "output_dir")}
    options["val_data"] = [f"{name}={path.resolve()}" for name, path in cfg.val_paths.items()]
    return json.loads(json.dumps(options, default=lambda path: str(path.expanduser().resolve())))


def changed_options(cfg: BaseConfig, stored: Options) -> dict[str, tuple[Any, Any]]:
    """name -> (stored, now) for each option that changes the result. One newer than the run counts as its default."""

    def flat(options: Options, prefix: str = "") -> dict[str, Any]:
        pairs = (flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in options.items())
        return {key: value for pair in pairs for key, value in pair.items()}

    before, now = flat(stored_options(type(cfg)())) | flat(stored), flat(stored_options(cfg))
    return {k: (before[k], now.get(k)) for k in before if k not in cfg.free_options and before[k] != now.get(k)}
