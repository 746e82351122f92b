"""A run's connection to Ray, which outlasts each restart of its workers."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from halfbyte import _core
from halfbyte._cluster.connection import WorkerResources, connect
from halfbyte._cluster.engine import RemoteEngine, TrainerLost
from halfbyte._config import Config, native_settings
from halfbyte._errors import InputError
from halfbyte._model import ModelFiles
from halfbyte._training.checkpoints import saved_checkpoints
from halfbyte._training.folder import RunFolder

_log = logging.getLogger("halfbyte")


def open_cluster(
    config: Config,
    files: ModelFiles,
    longest_prompt: int,
    rounding_folder: Path | None = None,
    **engine: object,
) -> _core.Cluster:
    """`engine` overrides that section for the workers."""
    tokenizer = files.tokenizer
    return _core.Cluster.open(
        files.folder,
        native_settings(config.native | {"engine": config.native["engine"] | engine}),
        config.cluster.trainers,
        config.native["rl"]["seed"] if config.model.random_weights else None,
        longest_prompt,
        tokenizer.size if tokenizer else 0,
        tokenizer.eos_token_ids if tokenizer else [],
        rounding_folder or files.folder,
        files.token_texts(config.native["sampling"]["stop"]),
    )


class RaySession(ExitStack):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        super().__init__()
        self._config, self._folder = config, folder
        self._resources: WorkerResources | None = None
        self._rounding_folder: Path | None = None
        self._furthest_step = 0
        self._restarts_since = 0

    @contextmanager
    def open_engine(self, config: Config, files: ModelFiles, longest_prompt: int) -> Iterator[RemoteEngine]:
        """Ray starts only now, when the run's inputs have passed their checks."""
        each = self._resources = self._resources or self.enter_context(connect(config))
        from halfbyte._cluster.actors import TrainerSetup
        from halfbyte._cluster.worker_group import RayWorkerGroup

        if files.rounding and self._rounding_folder is None:  # Where the trainers can read it.
            shared = tempfile.TemporaryDirectory(dir=self._folder.path.absolute(), prefix=".rounding-")
            self._rounding_folder = Path(self.enter_context(shared))
            files.rounding.save(self._rounding_folder)
        cluster = open_cluster(
            config,
            files,
            longest_prompt,
            self._rounding_folder,
            device=each.device,
            threads=each.threads,
            **each.memory,
        )
        each.check_store(cluster.weight_bytes)
        with RayWorkerGroup(cluster, config.cluster, each.reserved) as workers:
            with tempfile.NamedTemporaryFile(dir=self._folder.path.absolute(), prefix=".seen-") as marker:
                shared_files = [marker.name, str(files.folder.absolute() / "config.json")]
                workers.start(TrainerSetup(shared_files, each.variables))
            yield RemoteEngine(cluster, workers, config.cluster.samplers, config.cluster.trainers)

    def allow_restart(self, loss: TrainerLost) -> None:
        """Refuses when restarts have stopped taking the run any further."""
        step = max((row["step"] for row in self._folder.metrics.rows()), default=0)
        if step > self._furthest_step:
            self._furthest_step, self._restarts_since = step, 0
        if self._restarts_since >= self._config.cluster.max_restarts:
            raise InputError(
                f"{loss}\nThe run has not passed step {self._furthest_step} in {self._restarts_since} "
                "restarts (cluster.max_restarts); mend the cause, and go on with --resume"
            ) from None
        self._restarts_since += 1
        saved = saved_checkpoints(self._folder)
        place = saved[-1].name if saved else "the beginning, since it has no checkpoint"
        _log.warning(f"{str(loss).splitlines()[0]}\nThe run restarts from {place}.")
