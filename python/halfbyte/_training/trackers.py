"""Copies a run's figures to TensorBoard and Weights & Biases."""

import importlib
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from halfbyte._config import Config
from halfbyte._config.files import saved_sections
from halfbyte._errors import InputError

Tracker = Callable[[int, Mapping[str, float]], None]


def check_trackers(config: Config) -> None:
    """Refuses a missing extra before the model loads."""
    for extra, is_wanted in (("tensorboard", config.log.tensorboard), ("wandb", config.log.wandb_project)):
        try:
            if is_wanted:
                importlib.import_module(extra)
        except ImportError:
            raise InputError(f"logging to {extra} needs an extra: pip install 'halfbyte[{extra}]'") from None


@contextmanager
def open_trackers(
    config: Config, folder: Path, step: int
) -> Iterator[Callable[[str, Mapping[str, Any]], None]]:
    """Gives a function of a prefix, such as "train", and a row. `step` is where the run starts or resumes."""
    with ExitStack() as stack:
        trackers = []
        if config.log.tensorboard:
            trackers.append(stack.enter_context(_tensorboard(folder / "tensorboard", step)))
        if config.log.wandb_project:
            trackers.append(stack.enter_context(_wandb(config, folder)))

        def track(prefix: str, row: Mapping[str, Any]) -> None:
            figures = {
                f"{prefix}/{name}": value
                for name, value in row.items()
                if name != "step" and not isinstance(value, str) and math.isfinite(value)
            }
            for tracker in trackers:
                tracker(row["step"], figures)

        yield track


@contextmanager
def _tensorboard(folder: Path, start: int) -> Iterator[Tracker]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def track(step: int, figures: Mapping[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=name, simple_value=v) for name, v in figures.items()])
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    writer = EventFileWriter(str(folder), flush_secs=10)
    try:
        # Tells readers to forget the steps that a resumed run takes again.
        writer.add_event(Event(wall_time=time.time(), step=start + 1, session_log=SessionLog(status="START")))
        yield track
    finally:
        writer.close()


@contextmanager
def _wandb(config: Config, folder: Path) -> Iterator[Tracker]:
    import wandb

    kept_id = folder / "wandb" / "run-id"
    if not kept_id.exists():
        kept_id.parent.mkdir(exist_ok=True)
        kept_id.write_text(secrets.token_hex(6))
    try:
        run = wandb.init(
            project=config.log.wandb_project,
            name=folder.resolve().name,
            id=kept_id.read_text(),
            resume="allow",
            dir=folder,
            config=saved_sections(config),
        )
    except wandb.Error as error:
        raise InputError(
            f"W&B did not start ({error}); run `wandb login`, or set WANDB_MODE=offline"
        ) from None
    with run:
        # W&B's own counter cannot go back, as a resumed run's steps do.
        run.define_metric("*", step_metric="step")
        yield lambda step, figures: run.log({"step": step, **figures})
