"""From the command line to a Config. `parse_config` lists the layers, from the weakest to the strongest."""

import json
import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import tyro

from common import launcher
from common.checkpoints import newest_state
from common.config import BaseConfig, locatable
from common.errors import UserError
from common.sampling import divisible_batch
from common.values import (
    ONE_OFF,
    Options,
    apply_options,
    changed_options,
    dotted,
    has_option,
    option_values,
    read_yaml,
    stored_options,
    upgraded,
)
from common.weights import read_header

log = logging.getLogger("quartet")
C = TypeVar("C", bound=BaseConfig)

DRY_RUN = {"max_steps": 8, "epochs": None, "log_every": 2, "eval_every": 0, "save_every": 4, "histogram_every": 8}


def parse_config(
    config_class: type[C],
    presets: Mapping[str, Options],
    args: Sequence[str] | None = None,
    modes: Collection[str] = ("train", "eval", "predict", "check"),
) -> C:
    """Resolve the options. `presets` may have `paper`, and `demo`, which changes `quick` when there is no data."""
    flags = _read_flags(config_class, sys.argv[1:] if args is None else args)
    config_file = flags.get("config")
    from_file = dotted(read_yaml(config_file), config_class) if config_file else {}
    if {
        "preset",
        "fp16_initial_scale",
        "cudnn_benchmark",
    } <= from_file.keys():  # a run's config.yaml, perhaps an old one
        from_file = {
            k: v for k, v in upgraded(config_class, {}).items() if k not in (*ONE_OFF, "output_dir")
        } | from_file
    users_layers = [(config_file, from_file), ("accelerate launch", launcher.flags()), ("the flags", flags)]
    given = {name for _, options in users_layers for name in options}

    # The user's own layers decide which preset and which stored run lie beneath them.
    asked = _stack(config_class(), users_layers)
    if asked.mode not in modes:
        raise UserError(f"This script has no --mode {asked.mode}. Give launch(...) a function as `{asked.mode}=`.")
    source = _source_run(asked)
    demo = source is None and asked.preset == "quick" and not asked.data
    layers = [
        ("the preset", presets.get(asked.preset, {})),
        ("the demo preset", presets.get("demo", {}) if demo else {}),
        ("accelerate config", launcher.defaults()),
        (source, _inherited(asked, source, given) if source else {}),
        *users_layers,
    ]
    cfg = _stack(config_class(), layers)

    if cfg.mode != "train":
        cfg.checkpoint = source
        _choose_data(cfg, given, source)
    elif cfg.dry_run:
        fresh = {"checkpoint": None, "continue_from": None, "init_from": cfg.init_from or source}
        cfg = apply_options(cfg, DRY_RUN | fresh, "the dry run")
    elif cfg.output_dir is None:
        cfg.output_dir = _run_folder_of(source)
    cfg.resolve()
    cfg.require_at_least(1, "batch_size", "gradient_accumulation_steps")
    if cfg.mode == "train":
        cfg = _settle_defaults(cfg, given, apply_options(config_class(), presets.get(cfg.preset, {}), "preset"), source)
    cfg.given_options = frozenset(given)
    cfg.validate()
    return cfg


def _settle_defaults(cfg: C, given: set[str], preset: C, source: Path | None) -> C:
    """Fit a default batch and accumulation to the number of processes. A run that has begun keeps its own defaults."""
    fresh = cfg.overwrite or cfg.dry_run
    state = {} if fresh else newest_state(cfg.folder)
    if source is not None:
        state = newest_state(source) or read_header(source, cfg.task)
    chosen = {*given, *launcher.defaults(), *(state.get("given", []) if source else [])}
    most = preset.batch_size // preset.gradient_accumulation_steps  # the samples that one device is known to hold
    fit_parts = most < preset.batch_size and "gradient_accumulation_steps" not in chosen
    if fit_parts:
        cfg.gradient_accumulation_steps = 1
    default = cfg.batch_size
    rounded = cfg.batch_size = default if source or "batch_size" in given else divisible_batch(default, cfg)
    if source is None and not fresh:
        cfg = _keep_the_runs_defaults(cfg, given, state)
    if cfg.batch_size == rounded != default:
        log.info(f"The default batch of {default} is rounded up to {rounded}, so that it can be shared out.")
    if fit_parts and state and "given" not in state:  # no preset of release 1.0.0 accumulated
        cfg.gradient_accumulation_steps = state.get("config", {}).get("gradient_accumulation_steps", 1)
    elif fit_parts:
        share = max(1, cfg.batch_size // launcher.process_count())
        cfg.gradient_accumulation_steps = next(n for n in range(1, share + 1) if share % n == 0 and share <= n * most)
    return cfg


def _stack(cfg: C, layers: Sequence[tuple[object, Options]]) -> C:
    for name, options in layers:
        if "max_steps" in options and "epochs" not in options:  # a length in steps beats a weaker one in epochs
            options = {**options, "epochs": None}
        cfg = apply_options(cfg, options, name)
    return cfg


def _read_flags(config_class: type[BaseConfig], args: Sequence[str]) -> dict[str, Any]:
    """The options that the command line sets, by dotted name. tyro does not say which those are."""
    words = config_class.present_flags([str(arg) for arg in args])
    about = getattr(sys.modules.get(config_class.__module__), "__doc__", None)
    parsed = option_values(tyro.cli(config_class, args=words, use_underscores=True, description=about))
    named, defaults = _flag_names(words), option_values(config_class())
    return {name: value for name, value in parsed.items() if name in named or value != defaults[name]}


def _flag_names(words: Sequence[str]) -> set[str]:
    names = {word[2:].split("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return names | {name.removeprefix("no_").replace(".no_", ".") for name in names}


def _source_run(asked: BaseConfig) -> Path | None:
    """The run or weights that this command takes its options from."""
    if asked.continue_from is not None:
        if asked.mode != "train" or asked.checkpoint:
            raise UserError("--continue_from is for training, in place of --checkpoint.")
        own = newest_state(asked.output_dir) if asked.output_dir and not asked.overwrite else {}
        begun = own.get("origin") == str(asked.continue_from.resolve())
        return asked.output_dir if begun else asked.continue_from
    if asked.mode in ("eval", "predict") and asked.checkpoint is None:
        if not (asked.default_folder() / "run.json").exists():
            raise UserError(f"--mode {asked.mode} needs --checkpoint: a run folder, checkpoint folder or weights file.")
        return asked.default_folder()
    return asked.checkpoint


def _inherited(asked: BaseConfig, source: Path, given: set[str]) -> dict[str, Any]:
    """A stored run's options, less those that this script lacks and those that describe other data than this."""
    config_class = type(asked)
    stored = upgraded(config_class, read_header(source, asked.task)["config"])
    if unknown := [name for name in stored if not has_option(asked, name)]:
        log.warning(f"This script lacks some of the run's options: {', '.join(unknown)}.")
    stored = {name: value for name, value in stored.items() if name not in (*unknown, *ONE_OFF)}
    if asked.mode != "train" and given & {"data", "val_data"} and not _same_data(asked, stored):
        defaults, old_defaults = dotted(stored_options(config_class())), upgraded(config_class, {})
        for name in [name for name in stored if name.split(".")[0] in config_class.data_options]:
            if stored.pop(name) not in (defaults.get(name), old_defaults.get(name)) and name not in given:
                log.warning(f"The run's --{name} describes its own data, so this data is read without it.")
        stored |= {"data": [], "val_data": []}
    return stored


def _same_data(cfg: BaseConfig, stored: Options) -> bool:
    return all(stored_options(cfg)[name] == stored[name] for name in ("data", "val_data"))


def _choose_data(cfg: BaseConfig, given: set[str], source: Path | None) -> None:
    """`eval` reads val_data and `predict` reads data, whichever of the two was given or stored."""
    new_data = "data" in given
    if cfg.mode == "eval" and source and new_data:  # the training command again scores its validation sets
        new_data = not _same_data(cfg, read_header(source, cfg.task)["config"])
    if cfg.mode == "eval" and new_data and not cfg.val_data:
        cfg.val_data = tuple(map(str, cfg.data))
    elif cfg.mode == "predict" and not new_data and cfg.val_data:
        cfg.data = tuple(cfg.val_paths.values())
    elif cfg.mode == "eval" and not new_data and cfg.val_data:
        cfg.data = tuple(path for path in cfg.data if locatable(path))  # the training data is not needed


def _run_folder_of(checkpoint: Path | None) -> Path | None:
    places = (checkpoint, checkpoint.absolute().parent.parent) if checkpoint else ()
    return next((place for place in places if (place / "run.json").exists()), None)


def _keep_the_runs_defaults(cfg: C, given: set[str], state: dict[str, Any]) -> C:
    """A run goes on with the defaults that it began with. A flag that was dropped or changed is left to be refused."""
    if state.get("task") != cfg.task or state["config"]["preset"] != cfg.preset:
        return cfg
    chosen = {*given, *state.get("given", []), "data", "val_data"}
    if "given" not in state:  # release 1.0.0 kept only the commands
        with suppress(OSError, ValueError, KeyError):
            for start in json.loads((cfg.folder / "run.json").read_bytes())["starts"]:
                chosen |= _flag_names(cfg.present_flags(start["command"]))
    if chosen & {"max_steps", "epochs"}:
        chosen |= {"max_steps", "epochs"}
    scoring = {"val_samples", *(name for name in cfg.free_options if name not in BaseConfig.free_options)}
    changed = changed_options(cfg, state["config"], also=scoring)
    kept = {name: before for name, (before, _) in changed.items() if name not in chosen and has_option(cfg, name)}
    shown = [
        f"--{name} {value}" for name, value in kept.items() if name != "max_steps" or not state["config"]["epochs"]
    ]
    if shown:
        log.warning(f"This run keeps {', '.join(shown)}. For the present defaults, add --overwrite to start anew.")
    return apply_options(cfg, kept, cfg.folder)
