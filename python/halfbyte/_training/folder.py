"""A run's folder."""

import contextlib
import errno
import fcntl
import glob
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._config.files import read_toml, saved_sections
from halfbyte._errors import InputError
from halfbyte._hub import base_of
from halfbyte._model import ModelFiles
from halfbyte._owned import SavedFolder, remove_staged, staged_in
from halfbyte._records import StepLog, is_record, staging, writing
from halfbyte._text import optional_json_object

_log = logging.getLogger("halfbyte")

MANIFEST = "manifest.json"

# What version 0.1 saved. Later folders list their own files, so these never grow.
_SAVED_BY_0_1 = (
    *("config.json", "generation_config.json", "halfbyte.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
_MODEL_OF_0_1 = (
    *_SAVED_BY_0_1,
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
)
_CHECKPOINT_OF_0_1 = (
    *_SAVED_BY_0_1,
    *(MANIFEST, "state.safetensors", "state-[0-9]*.safetensors", "state*.safetensors.partial"),
)


def fresh_folder_name(prefix: str = "") -> str:
    return f"runs/{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Makes a folder and keeps other commands out. The lock goes with the process, however that ends."""
    with writing(folder):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:  # Otherwise this file system has no locks.
            os.close(lock)
            raise InputError(f"another run is using {folder}; stop it, or choose another --out") from None
    try:
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # Succeeds only if the command was refused before it wrote anything.
        os.close(lock)


def is_saved_by_a_run(path: Path) -> bool:
    """Whether it is a run's checkpoint or model, which only that run may replace."""
    is_checkpoint = (path / MANIFEST).exists() and SavedFolder(path, _CHECKPOINT_OF_0_1).is_ours()
    run = RunFolder(path.parent)
    return is_checkpoint or (is_record(run.metrics.path) and path in run._models())


class RunFolder:
    """As a context manager, it keeps other runs out."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.precision = self.path / "precision.json"
        self.rounding = self.path / _core.ROUNDING_FILE
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.eval_samples = self.path / "eval"
        self.metrics = StepLog(self.path / "metrics.jsonl")
        self.evaluations = StepLog(self.path / "eval.jsonl")
        self.samples = StepLog(self.path / "samples.jsonl")
        self._logs = (self.metrics, self.evaluations, self.samples)

    def __enter__(self) -> Self:
        self._hold = held(self.path)
        self._hold.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._hold.__exit__(None, None, None)

    def is_run(self) -> bool:
        """Whether Halfbyte began a run here. A config.toml is no proof, since people copy one to edit it."""
        try:
            out = read_toml(self.config)["run"]["out"]
        except (InputError, KeyError, TypeError) as error:
            if isinstance(error, InputError) and is_record(self.metrics.path):
                raise  # The run is real, and its config is missing, damaged or too new.
            return is_record(self.metrics.path)
        if any(is_record(log.path) for log in self._logs) or self.saved_checkpoints():
            return True
        # One that ended before its first step.
        is_saved_here = (
            isinstance(out, str) and os.path.isabs(out) and Path(out).resolve() == self.path.resolve()
        )
        return is_saved_here and self.config.read_bytes().startswith(b"format_version")

    def refuse_if_used(self, mend: str, *others: Path) -> None:
        """`mend` is for a folder that holds a run. For any other, the advice is to go elsewhere."""
        logs = [log.path for log in self._logs]
        own = (
            self.config,
            self.summary,
            self.precision,
            self.rounding,
            self.checkpoints,
            self.model,
            self.eval_samples,
            *logs,
            *others,
        )
        if found := next(filter(os.path.lexists, own), None):
            if self.is_run():
                raise InputError(f"{self.path} already holds a run ({found.name} is there); {mend}")
            raise InputError(
                f"{self.path} is not the folder of a training run, and its {found.name} would be written "
                "over; choose another --out"
            )

    def check_resumable(self) -> None:
        """Refuses to go on where that would lose something: another's file, or the run's own work."""
        foreign = [log.path for log in self._logs if not log.is_ours()]
        foreign += [path for path in (self.summary, self.precision) if not is_record(path)]
        if found := next(filter(os.path.lexists, foreign), None):
            raise InputError(f"{found} was not written by this run, and would be written over; move it away")
        self.tidy()
        saved = self.saved_checkpoints()
        for link in self.checkpoints.glob("step-" + "[0-9]" * 6):
            if not link.exists() and not (saved and link.name < saved[-1].path.name):
                raise InputError(f"{link} links to {link.readlink()}, which is not there; mend or remove it")
        if saved:
            return
        summary = optional_json_object(self.summary)
        if models := self._models():
            raise InputError(
                f"the run in {self.path} has finished and has no checkpoint; "
                f"to go on from its weights, start a new run with --model {models[-1]}"
            )
        was_saved = summary.get("steps") and read_toml(self.config).get("run", {}).get("save_checkpoints")
        if summary.get("finished") or was_saved:
            state = "finished" if summary.get("finished") else "stopped"
            raise InputError(
                f"the run in {self.path} has {state} and has no checkpoint, so it would start again over "
                "its logs; choose another --out"
            )

    def refuse_as_inputs(self, config: Config) -> None:
        """Refuses inputs that the run would rewrite or delete."""
        outputs = [self.summary, self.precision, *(log.path for log in self._logs), *self._eval_files()]
        outputs += [*self._models(), *(saved.path for saved in self._checkpoints())]
        # What a link leads to is safe, since only the link is replaced.
        places = {path.parent.resolve() / path.name for path in outputs if path.exists()}
        sections = saved_sections(config)
        teacher = Path(sections["model"]["teacher"])
        teachers_base = [base_of(teacher)] if teacher.is_absolute() and _core.is_adapter(teacher) else []
        for given in (
            sections["model"]["path"],
            sections["data"]["source"],
            sections["eval"]["source"],
            sections["model"]["teacher"],
            *teachers_base,
            sections["lora"]["adapter"],
        ):
            for name in given if isinstance(given, list) else [given]:
                for path in map(Path, [name, *glob.glob(name, recursive=True)]):
                    if places & {path.resolve(), path.parent.resolve() / path.name}:
                        raise InputError(f"{path} is an input, but the run writes over it; give a copy of it")

    def saved_checkpoints(self) -> list[SavedFolder]:
        """Those that are complete, oldest first."""
        return [saved for saved in self._checkpoints() if (saved.path / MANIFEST).exists()]

    def tidy(self) -> None:
        """Clears what a kill left half done. A checkpoint that was whole but for its name gets that."""
        with writing(self.checkpoints):
            for saved in self._checkpoints():
                if not (saved.path / MANIFEST).exists() and not saved.path.is_symlink():
                    saved.discard()
            for folder in (self.path, self.checkpoints, self.eval_samples):
                for staged, name in staged_in(folder).items():
                    if folder == self.checkpoints and (staged / MANIFEST).exists():
                        SavedFolder(folder / name).add(staged)
                    else:
                        remove_staged(staged)

    def eval_samples_of(self, step: int) -> Path:
        return self.eval_samples / f"step-{step:06}.jsonl"

    def rewind(self, step: int) -> None:
        """Forgets what was logged after `step`, which is about to happen again."""
        for log in self._logs:
            log.rewind(step)
        kept = {self.eval_samples_of(row["step"]) for row in self.evaluations.rows()}
        with writing(self.path):
            self.summary.unlink(missing_ok=True)
            for path in set(self._eval_files()) - kept:
                path.unlink()

    def sync(self) -> None:
        for log in self._logs:
            log.sync()

    def save_model(self, engine: AnyEngine, files: ModelFiles, config: Config, card: str) -> Path:
        with staging(self.model) as staged:
            engine.save_model(staged)
            files.complete(staged, config.native["sampling"]["stop_token_ids"])
            (staged / "README.md").write_text(card, encoding="utf-8")
            saved = SavedFolder(self.model, _MODEL_OF_0_1).replace(staged)
        if saved != self.model:
            _log.warning(f"{self.model} holds files that this run did not write, so the model is in {saved}")
        return saved

    def _eval_files(self) -> list[Path]:
        paths = self.eval_samples.glob("step-*.jsonl")
        return [path for path in paths if re.fullmatch(r"step-\d{6,}", path.stem) and is_record(path)]

    def _models(self) -> list[Path]:
        paths = sorted(p for p in self.path.glob("model*") if re.fullmatch(r"model(-\d+)?", p.name))
        return [path for path in paths if SavedFolder(path, _MODEL_OF_0_1).is_ours()]

    def _checkpoints(self) -> list[SavedFolder]:
        """Those of this run, complete or not, oldest first."""
        found = []
        for path in self.checkpoints.glob("step-*"):
            if match := re.fullmatch(r"step-(\d{6,})(?:-(\d+))?", path.name):
                has_state = (path / MANIFEST).exists() or any(path.glob("state*.safetensors*"))
                saved = SavedFolder(path, _CHECKPOINT_OF_0_1 if has_state and not match[2] else ())
                found.append((int(match[1]), int(match[2] or 1), saved))
        return [saved for *_, saved in sorted(found, key=lambda entry: entry[:2]) if saved.is_ours()]
