"""A training run's housekeeping, one call for each piece. The loop itself stays in the script."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import psutil
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from common import checkpoints, folder, ranks
from common.config import BaseConfig
from common.errors import UserError
from common.loading import train_batches
from common.logs import Logs, require_trackers
from common.metrics import Totals
from common.optim import MovingAverage
from common.options import stored_options
from common.results import Results, headline, keep_best, scores_of, write_results
from common.sampling import Sampler, step_seed
from common.signals import catch_stop_signals, heartbeat, watchdog
from common.timing import Stopwatch, profiled
from common.weights import Weights, export_weights

log = logging.getLogger("quartet")


class Run:
    """Entering it locks the run folder and resumes, or loads --init_from. Every rank makes every call.

    `model` and `optimizer` come from `accelerator.prepare`. `model` is the one that is averaged, evaluated and
    exported, and must be prepared first; other prepared networks and optimizers are checkpointed with it.
    `facts` is JSON that prediction needs besides the options, such as a range found in the data.
    """

    def __init__(
        self,
        cfg: BaseConfig,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: Optimizer,
        sampler: Sampler,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        if cfg.epochs is not None:
            cfg.max_steps = max(1, math.ceil(cfg.epochs * sampler.steps_per_epoch))
        require_trackers(cfg)
        self.cfg, self.accelerator, self.optimizer, self.sampler = cfg, accelerator, optimizer, sampler
        self.facts = dict(facts or {})
        self.model: Any = accelerator.unwrap_model(model)
        self.weights_file = f"model_{len(accelerator._models)}.safetensors" if cfg.ema_decay else "model.safetensors"
        self.average = MovingAverage(self.model, cfg.ema_decay, accelerator) if cfg.ema_decay else None
        self.step = 0  # updates done, counting the one under way
        self.from_scratch = True  # False once a checkpoint or --init_from has supplied the backbone
        # What a checkpoint carries besides tensors.
        self.progress: dict[str, Any] = {"skipped_steps": 0, "bad_streak": 0, "best": {}, "results": {}, "origin": None}
        self.window = Totals()  # losses since the last log line
        self.step_losses: list[Mapping[str, Any]] = []
        self.line: dict[str, float] = {}  # this step's line of metrics.jsonl
        self.logs: Logs | None = None
        self.saver, self.stopwatch, self.exits = checkpoints.Saver(cfg, accelerator), Stopwatch(), ExitStack()
        self.last_save = time.monotonic()
        self.began = self.last_save - (time.time() - psutil.Process().create_time())  # reading the data counts too
        self.stopping = False
        # None in the models here, but a changed script may use BatchNorm, which a forward pass alone alters.
        tracking = (module for module in self.model.modules() if getattr(module, "track_running_stats", False))
        self.statistics = [buffer for module in tracking for buffer in module.buffers()]

    def __enter__(self) -> Self:
        cfg, accelerator = self.cfg, self.accelerator
        with ExitStack() as exits:
            ranks.on_main(lambda: bool(exits.enter_context(folder.lock(cfg.folder))))
            self.signals = exits.enter_context(catch_stop_signals())
            exits.callback(self.saver.thread.shutdown)
            if start := ranks.on_main(lambda: folder.choose_start(cfg, self.sampler.sizes)):
                checkpoint, state = start
                ranks.on_all(lambda: checkpoints.load(checkpoint, accelerator))
                accelerator.step = 0  # its micro-batch counter, which may have been saved under another accumulation
                self.step, self.progress, self.from_scratch = state["step"], {k: state[k] for k in self.progress}, False
                if accelerator.is_main_process:
                    for name, (total, count) in state["window"].items():
                        self.window.sums[name], self.window.counts[name] = total, count
                finished = self.step >= cfg.max_steps
                log.info(f"This run finished at step {self.step}." if finished else f"Resuming from {checkpoint}")
            elif cfg.init_from is not None:
                lacking = Weights(cfg.init_from).load_into(self.model, strict=False)
                backbone = [key for key in self.model.state_dict() if key.startswith("backbone.")]
                self.from_scratch = 2 * len(set(backbone) & set(lacking)) > len(backbone)
            if cfg.checkpoint is not None:
                self.progress["origin"] = str(cfg.checkpoint.resolve())
            ranks.on_main(self._open_logs)
            self.exits = exits.pop_all()
        return self

    def _open_logs(self) -> None:
        cfg, accelerator = self.cfg, self.accelerator
        run_id = folder.prepare(cfg, accelerator, self.step)
        self.logs = Logs(cfg, accelerator, self.step, run_id, stored_options(cfg))
        log.info(
            f"{sum(p.numel() for p in self.model.parameters()) / 1e6:.2f} M parameters; "
            f"{sum(self.sampler.sizes)} training samples; {cfg.max_steps} steps of {cfg.batch_size}; "
            f"{accelerator.num_processes} x {accelerator.device.type}, {torch.get_num_threads()} threads; {cfg.folder}"
        )

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.exits:
            try:
                if error is None:
                    self._finish()
            finally:
                if self.logs is not None:
                    self.logs.close(error)

    def steps(self) -> Iterator[tuple[int, list[Any]]]:
        """(step, this rank's micro-batches) for each update that is left. Steps count from 0."""
        cfg, accelerator, first = self.cfg, self.accelerator, self.step
        if first == 0 and self.average is not None:
            self.average.model.load_state_dict(self.model.state_dict())
        if cfg.compile:
            self.model.compile()  # in place, so that the weights keep their names
        self.last_step = cfg.max_steps if cfg.stop_after is None else min(cfg.max_steps, first + cfg.stop_after)
        batches = self.batches(self.sampler, range(first, self.last_step))
        hidden = None if accelerator.is_main_process else True  # None: hidden unless on a terminal
        bar = tqdm(total=cfg.max_steps, initial=first, unit="step", disable=hidden, file=sys.stdout, dynamic_ncols=True)
        self.bar = self.exits.enter_context(bar)
        self.exits.enter_context(watchdog(60 * cfg.timeout_minutes, accelerator.process_index))
        profiler = self.exits.enter_context(ExitStack())
        profile_from = min(first + 2, self.last_step - 1) if cfg.profile else -9
        self.stopwatch = Stopwatch()
        for step in range(first, self.last_step):
            heartbeat()
            if step == profile_from:
                profiler.enter_context(profiled(cfg.folder / "profile", accelerator))
            with self.timed("data"):
                micro_batches = next(batches)
            # Dropout and the like then need no saved state either.
            seed = step_seed(cfg.seed, step, stream=-1 - accelerator.process_index)
            (torch.default_generator.manual_seed if accelerator.device.type == "cpu" else torch.manual_seed)(seed)
            self.statistics_before = [buffer.clone() for buffer in self.statistics]
            self.step = step + 1
            self.stopwatch.steps += 1
            yield step, micro_batches
            bar.update()
            if step == profile_from + 2 or self.stopping:
                profiler.close()
            if self.stopping:
                break
        bar.close()

    def batches(self, sampler: Sampler, steps: range) -> Iterator[list[Any]]:
        """Micro-batches outside `steps()`: from a second data set, or to calibrate on. Draw alike on all ranks."""
        return self.exits.enter_context(closing(train_batches(sampler, steps, self.cfg, self.accelerator)))

    def timed(self, phase: str) -> AbstractContextManager[None]:
        return self.stopwatch.timed(phase)

    def due(self, every: int) -> bool:
        """Whether this step is a multiple of `every`, or the last."""
        return self.step == self.cfg.max_steps or (every > 0 and self.step % every == 0)

    def record(self, losses: Mapping[str, Tensor], prefix: str = "loss") -> None:
        """Note a micro-batch's figures, to be logged as means over ranks and steps. It does not wait for the device."""
        self.step_losses.append({f"{prefix}/{name}": value.detach() for name, value in losses.items()})

    def record_update(self, grad_norm: float) -> None:
        """Account for the main optimizer's step, before its gradients are cleared."""
        cfg, progress = self.cfg, self.progress
        step_losses, self.step_losses = self.step_losses, []
        if math.isfinite(grad_norm):
            progress["bad_streak"] = 0
            for losses in (*step_losses, {"grad_norm": grad_norm}):
                self.window.add(losses)
            if self.average is not None:
                self.average.update(self.step)
        else:
            progress["bad_streak"] += 1
            progress["skipped_steps"] += 1
            for buffer, before in zip(self.statistics, self.statistics_before, strict=True):
                buffer.copy_(before)
            log.warning(
                f"Step {self.step} had a non-finite gradient and was skipped ({progress['skipped_steps']} so far)."
            )
            if progress["bad_streak"] >= cfg.max_bad_steps:
                raise UserError(
                    f"{progress['bad_streak']} non-finite steps in a row. The last checkpoint is intact. "
                    "Try a lower --learning_rate, no fp16, or --mode check on the data."
                )
        if cfg.histogram_every and self.due(cfg.histogram_every):
            named = [(name, p) for name, p in self.model.named_parameters() if p.grad is not None]
            self.histograms({f"weights/{n}": p for n, p in named} | {f"gradients/{n}": p.grad for n, p in named})

    def histograms(self, tensors: Mapping[str, Tensor]) -> None:
        if self.logs is not None:
            self.logs.histograms(self.step, tensors)

    def pictures(self, pictures: Mapping[str, np.ndarray]) -> None:
        """Save rank 0's uint8 [H, W, 3] pictures under pictures/, and send them to the trackers."""
        if self.logs is not None:
            self.logs.pictures(self.step, pictures)

    @property
    def trained(self) -> Any:
        """The model to evaluate and export: the moving average if there is one, and never a DDP wrapper."""
        if self.average is None:
            return self.model
        self.average.copy_buffers()
        return self.average.model

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Gives `trained` in evaluation mode, without gradients."""
        broadcast(self.statistics)
        modes = {module: module.training for module in self.model.modules()}
        uncompiled = torch.compiler.set_stance("force_eager") if self.cfg.compile else nullcontext()
        with self.timed("evaluation"), torch.no_grad(), uncompiled:
            yield self.trained.eval()
        for module, training in modes.items():
            module.training = training
        if self.accelerator.device.type == "cuda":
            torch.cuda.empty_cache()

    def report(self, results: Results) -> None:
        """Log each validation set's scores, and keep the weights wherever they are the best so far."""
        self.progress["results"] = {name: {**result, **scores_of(result)} for name, result in results.items()}
        for name, result in results.items():
            self.line |= {f"{name}/{metric}": score for metric, score in scores_of(result).items()}
            log.info(f"step {self.step}  {headline(name, result)}")
        self.progress["best"] = ranks.on_main(lambda: keep_best(self.cfg, results, self.trained, self._header()))

    def save_if_due(self) -> None:
        """End the step: write its log line, agree across ranks on whether to save or stop, and do so."""
        cfg, now = self.cfg, time.monotonic()
        self._log_step()
        out_of_time = cfg.stop_after_minutes is not None and now - self.began >= 60 * cfg.stop_after_minutes
        self.stopping, overdue, failed = ranks.any_rank(
            bool(self.signals) or out_of_time or self.step == self.last_step,
            0 < 60 * cfg.save_minutes <= now - self.last_save,
            self.saver.failed,
        )
        if failed:
            self.saver.wait()
        # In a streak of bad steps the weights are suspect, and must not push a good checkpoint out.
        if self.stopping or ((overdue or self.due(cfg.save_every)) and self.progress["bad_streak"] < 2):
            with self.timed("save"):
                ranks.on_main(lambda: self.logs.flush() if self.logs else None)
                if self.average is not None:
                    self.average.copy_buffers()
                state = {
                    "weights": self.weights_file,
                    "data_sizes": self.sampler.sizes,
                    "window": self.window.collect(),
                }
                self.saver.save({**self._header(), **self.progress, **state})
            self.last_save = time.monotonic()

    def _log_step(self) -> None:
        cfg, evaluated = self.cfg, bool(self.line)
        if self.due(cfg.log_every):
            group = self.optimizer.param_groups[-1]
            self.line |= self.window.means() | self.stopwatch.lap(cfg.batch_size)
            self.line["learning_rate"] = group["lr"] / (group.get("lr_scale") or 1.0)
            self.line["epoch"] = self.step / self.sampler.steps_per_epoch
            self.line["skipped_steps"] = self.progress["skipped_steps"]
            self.window = Totals()
            left = tqdm.format_interval((cfg.max_steps - self.step) * self.line["time/step"])
            status = f"loss {self.line.get('loss/total', math.nan):.4f}  lr {self.line['learning_rate']:.1e}"
            status += f"  {self.line['samples_per_second']:.1f} samples/s"
            self.bar.set_postfix_str(status, refresh=False)
            if self.bar.disable:
                log.info(f"step {self.step}/{cfg.max_steps}  {status}  {left} left")
        if self.line and self.logs is not None:
            self.logs.scalars(self.step, self.line)
            if evaluated and self.step < cfg.max_steps:
                with self.timed("evaluation"):
                    self._plot(final=False)
        self.line = {}

    def _plot(self, final: bool) -> None:
        if self.logs is not None:
            self.logs.plot([entry.rsplit(":", 1)[0] for entry in self.cfg.best_metric], pdf=final)

    def _header(self) -> dict[str, Any]:
        about = {"format_version": checkpoints.FORMAT_VERSION, "task": self.cfg.task, "step": self.step}
        return {**about, "config": stored_options(self.cfg), "facts": self.facts}

    def _finish(self) -> None:
        cfg = self.cfg
        self.saver.wait()
        if self.step < cfg.max_steps:
            again = "The same command" + ", without --overwrite," * cfg.overwrite
            log.info(f"Saved and stopped at step {self.step} of {cfg.max_steps}. {again} goes on from there.")
            return
        # Both follow from the last checkpoint, so a job that was killed just here completes them on its next start.
        ranks.on_main(lambda: export_weights(self.trained, cfg.folder / "model.safetensors", self._header()))
        self._plot(final=True)
        write_results(cfg, self.step, self.progress["results"])
        log.info(f"Weights: {cfg.folder / 'model.safetensors'}")
