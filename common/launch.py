"""A script's entry point: parse the options, set up processes and threads, run one mode, end cleanly."""

import ctypes
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs, InitProcessGroupKwargs, set_seed

from common import internals, launcher, ranks
from common.config import BaseConfig
from common.errors import UserError
from common.folder import refuse_early
from common.loading import require_divisible
from common.logs import log_to_console, require_trackers
from common.options import C, Options, parse_config
from common.sampling import earlier_schedulers, live_schedulers
from common.signals import in_notebook

log = logging.getLogger("quartet")

MOST_WORKERS = 8  # for each GPU, by default
PIP_NAMES = {"skimage": "scikit-image", "sklearn": "scikit-learn"}  # where a package is not called as its module is


def launch(
    config_class: type[C],
    presets: Mapping[str, Options] | None = None,
    *,
    args: Sequence[str] | None = None,
    **modes: Callable[[C, Accelerator], None],
) -> None:
    """Call the function of the chosen `--mode`. A user's mistake ends in one message and exit code 2.

    `args` stands in for the command line. In a notebook there is none, and errors are raised as they are.
    """
    if in_notebook():
        return _run_mode(config_class, presets or {}, args or [], modes)
    try:
        _run_mode(config_class, presets or {}, args, modes)
    except UserError as error:
        _leave(f"error: {error}", 2)
    except ModuleNotFoundError as error:
        if not error.name or "." in error.name:
            raise
        _leave(f"error: {error.name} is not installed. Run: pip install {PIP_NAMES.get(error.name, error.name)}", 2)
    except OSError as error:
        if error.errno is None:
            raise
        _leave(f"error: {error}. Free some space or fix the path, then run the same command again.", 2)
    except KeyboardInterrupt:
        _leave("Interrupted.", 130)
    except Exception:
        if not torch.distributed.is_initialized():
            raise
        _leave(f"{traceback.format_exc()}error: rank {torch.distributed.get_rank()} failed; the job ends.", 1)


def _run_mode(config_class: type[C], presets: Mapping[str, Options], args: Sequence[str] | None, modes: dict) -> None:
    log_to_console()
    cfg = parse_config(config_class, presets, args, modes)
    accelerator = make_accelerator(cfg)
    with ExitStack() as stack:
        if cfg.dry_run:
            scratch = ranks.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="quartet-")))
            cfg.output_dir = Path(scratch)
        elif cfg.mode != "train" and (cfg.folder / "run.json").exists():
            raise UserError(f"{cfg.folder} holds a training run. Give --mode {cfg.mode} its own --output_dir.")
        if cfg.mode in ("train", "eval") or accelerator.is_main_process:
            try:
                modes[cfg.mode](cfg, accelerator)
            except RuntimeError as error:
                if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
                    raise
                raise UserError(f"{str(error).split('. ')[0]}. {_to_save_memory(cfg, accelerator)}") from error
        if cfg.mode in ("train", "eval"):
            ranks.gather(None)
    if cfg.dry_run:
        log.info("The dry run passed, and its files have been removed.")
    accelerator.free_memory()  # a DDP wrapper that outlives its process group can deadlock the exit
    accelerator.end_training()


def _to_save_memory(cfg: BaseConfig, accelerator: Accelerator) -> str:
    share = cfg.batch_size // accelerator.num_processes
    splits = [parts for parts in range(cfg.gradient_accumulation_steps + 1, share + 1) if share % parts == 0]
    if cfg.mode == "train" and splits:
        return f"Add --gradient_accumulation_steps {splits[0]}, which takes the same batch in smaller parts."
    lighter = "--mixed_precision bf16, " if cfg.mixed_precision == "no" else ""
    return f"Try {lighter}smaller images or a smaller model (see --help), and see that nothing else uses the device."


def _leave(message: str, code: int) -> None:
    with suppress(OSError):
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
    if torch.distributed.is_initialized():
        os._exit(code)  # tearing down a group whose peers are gone can wait for ever
    sys.exit(code)


def make_accelerator(cfg: BaseConfig) -> Accelerator:
    """An Accelerator that follows the options, with the generators seeded."""
    launcher.refuse_unsupported()
    internals.forget_precision()
    world_size = launcher.process_count()
    # Unless told that there is no GPU, Accelerate runs several CPU processes as unconnected copies.
    no_gpu = not torch.accelerator.is_available() or (world_size > 1 and torch.backends.mps.is_available())
    bucket = 100 if no_gpu else DistributedDataParallelKwargs.bucket_cap_mb  # a CPU has no spare core to send early
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS")
        accelerator = Accelerator(
            cpu=no_gpu,
            mixed_precision=cfg.mixed_precision,
            dynamo_backend="no",  # `Run` compiles in place, with the launcher's backend
            kwargs_handlers=[
                InitProcessGroupKwargs(timeout=_collective_timeout(cfg)),
                GradScalerKwargs(init_scale=cfg.fp16_initial_scale),
                # Networks may join late in a run. The search for unused parameters also fixes the order in which
                # gradients are summed, without which a resume on 3 or more ranks differs in the last bit.
                DistributedDataParallelKwargs(
                    find_unused_parameters=True, broadcast_buffers=False, bucket_cap_mb=bucket
                ),
            ],
        )
    if accelerator.num_processes != world_size or accelerator.device.type == "xla":
        raise UserError(f"Cannot use {accelerator.distributed_type.value}, with WORLD_SIZE {world_size}. Use torchrun.")
    _apply(cfg, accelerator)
    if accelerator.device.type != "cpu" and not cfg.num_workers and "num_workers" not in cfg.given_options:
        cfg.num_workers = max(1, min(MOST_WORKERS, launcher.cores_per_process() - 1))
    if accelerator.device.type == "cpu":
        _use_the_cpu_well()
        if cfg.mixed_precision == "fp16":
            log.warning("fp16 needs a GPU, so this runs in float32. bf16 does work on a CPU.")
    return accelerator


def set_up(cfg: BaseConfig, accelerator: Accelerator) -> None:
    """The first line of `train`, which can then be called directly: seeds, and refusals that need no data."""
    _apply(cfg, accelerator)
    if cfg.mode == "train":
        require_divisible(cfg.batch_size, accelerator.num_processes, cfg.gradient_accumulation_steps)
        require_trackers(cfg)
        ranks.on_main(lambda: refuse_early(cfg))


def _apply(cfg: BaseConfig, accelerator: Accelerator) -> None:
    log_to_console()
    cfg.resolve()
    cfg.validate()
    if accelerator.mixed_precision != cfg.mixed_precision:
        raise UserError(f"The Accelerator's mixed precision is not {cfg.mixed_precision}. Use make_accelerator(cfg).")
    if internals.prepared_models(accelerator):
        accelerator.free_memory()  # those of an earlier run, which would be saved with this one
    if cfg.epochs is not None:
        earlier_schedulers.update(live_schedulers())
    accelerator.gradient_accumulation_steps = cfg.gradient_accumulation_steps
    ranks.connect(_collective_timeout(cfg))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = cfg.tf32
    torch.backends.cudnn.benchmark = cfg.cudnn_benchmark
    set_seed(cfg.seed)


def _collective_timeout(cfg: BaseConfig) -> timedelta:
    """Longer than the watchdog's, which says where a rank is stuck."""
    if cfg.debug or not cfg.timeout_minutes:
        return timedelta(days=7)
    return timedelta(minutes=max(2 * cfg.timeout_minutes, 0.5))


def _use_the_cpu_well() -> None:
    # A sharp softmax makes numbers below 1e-38, which are very slow. Threads started later inherit the setting.
    torch.set_flush_denormal(True)
    launcher.share_the_cores()
    # glibc hands freed large blocks back to the kernel, so each step would fault its activations in again.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)
