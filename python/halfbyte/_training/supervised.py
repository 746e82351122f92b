"""What SFT and distillation share: a loss that needs no reward, and its measure on held-out rows."""

import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from halfbyte import _core
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config, native_settings
from halfbyte._console import Progress
from halfbyte._data.demonstrations import loss_tokens
from halfbyte._errors import InputError
from halfbyte._records import to_json_lines, write_atomically
from halfbyte._rewards import RewardSettings
from halfbyte._text.turns import Demonstration
from halfbyte._training.method import Figures, Method
from halfbyte._training.summary import metrics_row

_ROWS_AT_ONCE = 64
_METRICS = "loss entropy grad_norm grad_spike updates_skipped lr expert_load tokens tokens_per_second seconds"


class Supervised(Method):
    defaults: ClassVar[Mapping[str, Any]] = {
        "optimizer.lr": 2e-5,
        "algorithm.averaging": "token",
        "rl.group": 1,
    }
    adapter_lr = 2e-4

    _config: Config

    @classmethod
    def warnings(cls, config: Config) -> list[str]:
        """Those about groups and sampling are for policy gradients."""
        return native_settings({"recipe": config.native["recipe"]}).training_warnings()

    @staticmethod
    def refuse_unused(config: Config, more: Mapping[str, Any]) -> None:
        """Settings that would be ignored, or that need rewards."""
        algorithm = config.native["algorithm"]
        unused = {
            "an environment": config.has_environment,
            "reward.function": config.reward.functions != RewardSettings().functions,
            'tools.functions (a "tools" column shows the model its tools)': config.tools.are_used,
            "cluster.address": config.cluster.address,
            **{
                f"algorithm.{key}": algorithm[key]
                for key in ("kl_beta", "log_kl", "refill", "length_penalty", "replay_weights")
            },
            **more,
        }
        if name := next((name for name, is_set in unused.items() if is_set), None):
            raise InputError(f"`halfbyte {config.run.method}` has no use for {name}; leave it out")

    def _supervise(self, engine: AnyEngine, teacher: Path | None = None, adapter: str = "") -> _core.Engine:
        assert isinstance(engine, _core.Engine)
        self._supervision = _core.Supervision(engine, teacher, adapter)
        return engine

    @staticmethod
    def _row(update: Mapping[str, float], *more: str) -> Figures:
        row = metrics_row(update)
        return {name: row[name] for name in ("step", *_METRICS.split(), "seconds_training", *more)}

    def _measure(
        self,
        rows: Iterable[tuple[Figures, list[Demonstration]]],
        count: int,
        saved: Path,
        should_stop: Callable[[], bool],
        started: float,
    ) -> Figures | None:
        """The mean loss of a token. `rows` has a record to save, and the sequences, for each of `count`."""
        records: list[Figures] = []
        totals: list[float] = []
        rest = iter(rows)
        with Progress("evaluating", count, shown=self._config.log.progress) as progress:
            while batch := list(islice(rest, _ROWS_AT_ONCE)):
                if should_stop():
                    return None
                sums = iter(
                    self._supervision.evaluate([each for _, sequences in batch for each in sequences])
                )
                for record, sequences in batch:
                    loss, tokens = sum(islice(sums, len(sequences))), loss_tokens(sequences)
                    records.append({**record, "tokens": tokens, "loss": loss / tokens})
                    totals.append(loss)
                progress.update(len(records))
        write_atomically(saved, to_json_lines(records))
        counts = [record["tokens"] for record in records]
        loss, error = _core.estimate_ratio(totals, counts)
        return {
            "prompts": count,
            "tokens": sum(counts),
            "loss": loss,
            "loss_error": error,
            "seconds": time.monotonic() - started,
        }
