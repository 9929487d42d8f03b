"""What benchmarks/speed.py installs in a script's process, to measure it or to switch a default off."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Semaphore
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import common.optim
from common import ranks
from common.guards import Guard
from common.run import Run
from common.sampling import Sampler

MARK = "measured: "


def report(**figures: float) -> None:
    print(MARK + json.dumps(figures), flush=True)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def one_thread() -> None:
    torch.set_num_threads(1)


def without_channels_last() -> None:
    torch.channels_last = torch.contiguous_format


def without_fused_adamw() -> None:
    setattr(common.optim, "AdamW", lambda groups, lr, fused: torch.optim.AdamW(groups, lr))  # noqa: B010


def without_exchange() -> None:
    """Each rank keeps its own gradients. What two ranks then give is all that the machine has to give."""
    forward = DistributedDataParallel.forward

    def alone(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        with model.no_sync():
            return forward(model, *args, **kwargs)

    setattr(DistributedDataParallel, "forward", alone)  # noqa: B010
    setattr(Guard, "_check_first_step", lambda _: None)  # noqa: B010 (it would refuse this)


def time_steps(turn: Semaphore, next_turn: Semaphore, warm_up: int) -> None:
    """Take a step whenever it is this job's turn. Reports the median step, and the GPU's peak memory."""
    steps = Run.steps

    def timed(run: Run) -> Iterator[tuple[int, list[Any]]]:
        times, waits, remaining = [], [], steps(run)
        while True:
            if run.accelerator.is_main_process:
                turn.acquire()
            ranks.gather(None)
            start = now()
            if item := next(remaining, None):
                waits.append(now() - start)
                yield item
                times.append(now() - start)
            if run.accelerator.is_main_process:
                next_turn.release()
            if item is None:
                break
        times = [max(own) for own in zip(*ranks.gather(times), strict=True)]  # a step lasts as long as its slowest rank
        kept = slice(warm_up, -1)  # the last step saves a checkpoint
        report(step=median(times[kept]), waiting=sum(waits[kept]) / sum(times[kept]), warm_up=sum(times[:warm_up]))
        report(batch=run.cfg.batch_size, device=torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0)

    setattr(Run, "steps", timed)  # noqa: B010


def race_a_bare_loop(warm_up: int, with_lightning: bool) -> None:
    """Follow each of the script's steps with one of a bare loop: the same model, batch, loss, clipping and optimizer.

    It repeats the script's own calls of the model and the loss, so both are at the same stage of a curriculum.
    Taking turns makes both feel the same noise. The script's time includes fetching its batch and logging.
    """
    steps, load, cached = Run.steps, Sampler.load, {}
    calls: dict[str, Any] = {}

    def load_once(sampler: Sampler, step: int, *place: int) -> Any:
        if sampler not in cached:
            cached[sampler] = load(sampler, step, *place)
        return cached[sampler]

    def racing(run: Run) -> Iterator[tuple[int, list[Any]]]:
        script = vars(sys.modules["__main__"])
        compute_losses = script["compute_losses"]

        def noting_losses(*args: Any) -> Any:
            calls.update(loss=args, scored=calls["outputs"])
            return compute_losses(*args)

        script["compute_losses"] = noting_losses
        run.model.register_forward_hook(lambda _, args, outputs: calls.update(inputs=args, outputs=outputs))
        if prepare := script.get("prepare"):  # train_hmr.py renders its images in the step: those are data too
            script["prepare"] = lambda *args: calls.get("batch") or calls.setdefault("batch", prepare(*args))
        optimizer = getattr(run.optimizer, "optimizer")  # noqa: B009
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def loss() -> Tensor:
            outputs = run.model(*calls["inputs"])
            return compute_losses(*(outputs if arg is calls["scored"] else arg for arg in calls["loss"]))["total"]

        def bare_step() -> float:
            start = now()
            loss().backward()
            nn.utils.clip_grad_norm_(parameters, run.cfg.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            if run.average is not None:
                run.average.update(run.step)
            return now() - start

        times, last = [], 0.0
        for item in steps(run):
            yield item
            times.append((now() - last, bare_step()))
            last = now()
        script_times, bare_times = zip(*times[warm_up:-1], strict=True)  # the last step saves a checkpoint
        report(script=sum(script_times) / sum(bare_times))
        if with_lightning:
            report(lightning=race_lightning(run, loss, optimizer, bare_step))

    setattr(Sampler, "load", load_once)  # noqa: B010
    setattr(Run, "steps", racing)  # noqa: B010


def race_lightning(run: Run, loss: Callable[[], Tensor], optimizer: Any, bare_step: Callable[[], float]) -> float:
    """The same race for Lightning's Trainer, logging to TensorBoard as often as the script."""
    import lightning

    times, clock = [], [0.0]

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = run.model

        def training_step(self, batch: object) -> Tensor:
            self.log("loss", total := loss(), batch_size=1)
            return total

        def configure_optimizers(self) -> Any:
            return optimizer

        def on_train_batch_end(self, *_: object) -> None:
            optimizer.zero_grad()
            times.append((now() - clock[0], bare_step()))
            clock[0] = now()

    options = {"max_steps": 27, "log_every_n_steps": 25, "gradient_clip_val": run.cfg.max_grad_norm, "devices": 1}
    trainer = lightning.Trainer(
        default_root_dir=run.cfg.folder, enable_checkpointing=False, enable_progress_bar=False, **options
    )
    trainer.fit(Module(), list(range(27)))
    trainer_times, bare_times = zip(*times[2:], strict=True)
    return sum(trainer_times) / sum(bare_times)
