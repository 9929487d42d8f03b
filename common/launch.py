"""A script's entry point: parse the options, set up processes and threads, run one mode, end cleanly."""

import ctypes
import gc
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs, InitProcessGroupKwargs, set_seed

from common import ranks
from common.config import BaseConfig
from common.errors import UserError
from common.logs import log_to_console
from common.options import C, Options, parse_config

log = logging.getLogger("quartet")


def launch(config_class: type[C], presets: Mapping[str, Options], **modes: Callable[[C, Accelerator], None]) -> None:
    """Call the function of the chosen `--mode`. A user's mistake ends in one message and exit code 2."""
    log_to_console()
    try:
        cfg = parse_config(config_class, presets)
        accelerator = make_accelerator(cfg)
        with ExitStack() as stack:
            if cfg.dry_run:
                scratch = ranks.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="quartet-")))
                cfg.output_dir = Path(scratch)
            elif cfg.mode != "train" and (cfg.folder / "run.json").exists():
                raise UserError(f"{cfg.folder} holds a training run. Give --mode {cfg.mode} its own --output_dir.")
            if cfg.mode in ("train", "eval") or accelerator.is_main_process:
                modes[cfg.mode](cfg, accelerator)
            if cfg.mode in ("train", "eval"):
                ranks.gather(None)
        if cfg.dry_run:
            log.info("The dry run passed, and its files have been removed.")
        gc.collect()  # a DDP wrapper that outlives its process group can deadlock the exit
        accelerator.end_training()
    except UserError as error:
        _leave(f"error: {error}", 2)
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


def _leave(message: str, code: int) -> None:
    with suppress(OSError):
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
    if torch.distributed.is_initialized():
        os._exit(code)  # tearing down a group whose peers are gone can wait for ever
    sys.exit(code)


def make_accelerator(cfg: BaseConfig) -> Accelerator:
    timeout = timedelta(minutes=cfg.timeout_minutes)
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    # Unless told that there is no GPU, Accelerate runs several CPU processes as unconnected copies.
    no_gpu = not torch.accelerator.is_available() or (world_size > 1 and torch.backends.mps.is_available())
    if no_gpu and cfg.mixed_precision == "fp16":
        log.warning("fp16 needs a GPU, so this runs in float32. bf16 does work on a CPU.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "OMP_NUM_THREADS")
        accelerator = Accelerator(
            cpu=no_gpu,
            mixed_precision=cfg.mixed_precision,
            gradient_accumulation_steps=cfg.gradient_accumulation_steps,
            kwargs_handlers=[
                InitProcessGroupKwargs(timeout=max(2 * timeout, timedelta(seconds=30))),  # the watchdog comes first
                GradScalerKwargs(init_scale=cfg.fp16_initial_scale),
                # Networks may join late in a run. The search for unused parameters also fixes the order in which
                # gradients are summed, without which a resume on 3 or more ranks differs in the last bit.
                DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
            ],
        )
    if accelerator.num_processes != world_size:
        raise UserError(f"WORLD_SIZE is {world_size}, but {accelerator.num_processes} joined. Launch with torchrun.")
    if world_size == 1 and {"MASTER_ADDR", "ACCELERATE_DYNAMO_BACKEND"} <= set(os.environ):
        log.warning("accelerate launch started one process. Several need --multi_gpu, also on a CPU.")
    if not accelerator.is_main_process:
        log.setLevel(logging.ERROR)
    ranks.connect(2 * timeout)
    if accelerator.device.type == "cpu":
        _use_the_cpu_well()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = cfg.tf32
    torch.backends.cudnn.benchmark = cfg.cudnn_benchmark
    set_seed(cfg.seed)
    return accelerator


def _use_the_cpu_well() -> None:
    # A sharp softmax makes numbers below 1e-38, which are very slow. Threads started later inherit the setting.
    torch.set_flush_denormal(True)
    # Launchers set OMP_NUM_THREADS=1 on their own. It is the user's wish only if the launcher itself was given it.
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        launched = {"ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID"} & set(os.environ)
        if launched and not any(
            word.startswith(("OMP_NUM_THREADS", "--num_cpu_threads", "--num-cpu-threads"))
            for word in (*launcher.environ(), *launcher.cmdline())
        ):
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            cores = min(cores, max(2, psutil.cpu_count(logical=False) or cores))
            torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    # glibc hands freed large blocks back to the kernel, so each step would fault its activations in again.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)
