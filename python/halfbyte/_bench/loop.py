from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halfbyte import _core
from halfbyte._bench.gpu_memory import watched_gpu_memory
from halfbyte._bench.model import BenchModel, Row, bandwidth, subject
from halfbyte._plan import describe_plan
from halfbyte._records import with_counts

_COUNTS = ("steps", "tokens_checked", "staleness_max", "length_max", "preemptions")


@dataclass(frozen=True)
class Load:
    """Response lengths are log-normal."""

    prompts: int
    group: int
    prompt_tokens: int
    median_length: float
    sigma: float
    max_tokens: int


def run(model: BenchModel, load: Load, bounds: Sequence[int], steps: int, warm_up: int) -> Row:
    """A row for each bound on staleness. The run is longer than what is timed, so its queue never drains."""
    with watched_gpu_memory() as peak:
        return _run(model, load, bounds, steps, warm_up, peak)


def _run(
    model: BenchModel,
    load: Load,
    bounds: Sequence[int],
    steps: int,
    warm_up: int,
    peak: Callable[[], float | None],
) -> Row:
    shape = model.shape(4 if model.is_on_gpu() else 1)
    defaults = {
        "rl.prompts": load.prompts,
        "rl.group": load.group,
        "sampling.max_tokens": load.max_tokens,
        "sampling.ignore_eos": True,
        "engine.max_sequences": load.prompts * load.group,
    }
    free = model.capacity().device_bytes
    result: Row = {}
    rows: list[Row] = []
    for bound in bounds:
        skipped = warm_up if bound > 0 else min(warm_up, 1)
        forced = {"rl.max_staleness": bound, "rl.steps": skipped + steps + bound + 1}
        engine = model.open(shape, defaults, forced, training=True, longest_prompt=load.prompt_tokens)
        plan = engine.plan
        result = result or subject(model, shape, engine) | {"plan": describe_plan(plan)}
        metrics = _core.bench_loop(
            engine, load.prompt_tokens, load.median_length, load.sigma, skipped + steps
        )
        # Nothing is freed during a run, so what is in use at its end is its peak. Loading has another.
        memory = {"planned_bytes": float(plan["device_bytes"]), "used_bytes": float(free - engine.free_bytes)}
        if len(rows) + 1 == len(bounds):
            if plan["on_gpu"] and (most := peak()):
                result["peak_bytes"] = most
            result |= bandwidth(engine)  # Only now, or its buffers would be the peak.
        del engine
        summary = with_counts(_core.bench_loop_summary(metrics, skipped), _COUNTS)
        rows.append({"max_staleness": bound} | summary | (memory if plan["on_gpu"] else {}))
    for row in rows:
        row["speedup"] = row["tokens_per_second"] / rows[0]["tokens_per_second"]
    return result | vars(load) | {"rows": rows}
