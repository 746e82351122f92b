"""A run's folder."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Self

from halfbyte._cluster.engine import AnyEngine
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._records import StepLog, writing


def fresh_folder_name(prefix: str = "") -> str:
    return f"runs/{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    """As a context manager, it keeps other runs out. The lock goes with the process, however that ends."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.eval_samples = self.path / "eval"
        self.metrics = StepLog(self.path / "metrics.jsonl")
        self.evaluations = StepLog(self.path / "eval.jsonl")
        self.samples = StepLog(self.path / "samples.jsonl")
        self._logs = (self.metrics, self.evaluations, self.samples)

    def __enter__(self) -> Self:
        with writing(self.path):
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # Otherwise this file system has no locks.
                os.close(self._lock)
                raise InputError(
                    f"another run is using {self.path}; stop it, or choose another --out"
                ) from None
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_new:
            with contextlib.suppress(OSError):
                self.path.rmdir()  # Succeeds only if the run was refused before it wrote anything.
        os.close(self._lock)

    def refuse_if_used(self, mend: str, *others: Path) -> None:
        own = (
            self.summary,
            self.checkpoints,
            self.model,
            self.eval_samples,
            *(log.path for log in self._logs),
        )
        if found := next((path for path in (self.config, *own, *others) if path.exists()), None):
            raise InputError(f"{self.path} already holds a run ({found.name} is there); {mend}")

    def eval_samples_of(self, step: int) -> Path:
        return self.eval_samples / f"step-{step:06}.jsonl"

    def rewind(self, step: int) -> None:
        """Forgets what was logged after `step`, which is about to happen again."""
        for log in self._logs:
            log.rewind(step)
        kept = {self.eval_samples_of(row["step"]) for row in self.evaluations.rows()}
        with writing(self.path):
            self.summary.unlink(missing_ok=True)
            for path in set(self.eval_samples.glob("step-*.jsonl*")) - kept:
                path.unlink()

    def sync(self) -> None:
        for log in self._logs:
            log.sync()

    def save_model(self, engine: AnyEngine, files: ModelFiles) -> None:
        partial = self.path / "model.partial"
        with writing(self.model):
            shutil.rmtree(partial, ignore_errors=True)
            engine.save_model(partial)
            files.complete(partial)
            shutil.rmtree(self.model, ignore_errors=True)
            partial.rename(self.model)
