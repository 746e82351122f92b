from collections.abc import Sequence

from halfbyte import _core
from halfbyte._bench.model import BenchModel, Row, heading
from halfbyte._records import with_counts

Case = tuple[int, int]
"""Batch and context."""

_GPU_CASES = ((64, 1024), (256, 1024), (32, 8192), (1, 1024))
_CPU_CASES = ((1, 128), (32, 128))
_RIVALS: dict[str, dict[str, object]] = {
    "bf16": {"recipe.preset": "bf16"},
    "mxfp8": {"recipe.preset": "mxfp8"},
    "without 4/6": {"recipe.four_over_six": False},
}


def run(model: BenchModel, cases: Sequence[Case], steps: int, *, compare: bool) -> Row:
    """With `compare`, the first case is also run under other recipes."""
    on_gpu = model.is_on_gpu()
    cases = cases or (_GPU_CASES if on_gpu else _CPU_CASES)
    shape = model.shape(None if on_gpu else 2)
    defaults = {"engine.max_sequences": max(batch for batch, _ in cases)}
    engine = model.open(shape, defaults)
    result = heading(model, shape, engine)

    def measure(engine: _core.Engine, recipe: str, case: Case) -> Row:
        row = with_counts(_core.bench_decode(engine, *case, steps), ["batch", "tokens_checked"])
        row["context"] = round(row["context"])
        limit = row["batch"] * result["copy_bytes_per_second"] / (row["weight_bytes"] + row["kv_bytes"])
        share = row["tokens_per_second"] / limit
        return {"recipe": recipe, **row, "limit_tokens_per_second": limit, "share_of_limit": share}

    rows = [measure(engine, result["recipe"], case) for case in cases]
    if "lora" not in result:  # A frozen base is never published again.
        publish = _core.bench_publish(engine)
        result["publish_seconds"] = publish["seconds"]
        result["publish_limit_seconds"] = publish["bytes"] / result["copy_bytes_per_second"]
    del engine
    for name, forced in _RIVALS.items() if compare else ():
        if name != result["recipe"] and (name != "without 4/6" or result["recipe"] == "nvfp4"):
            rows.append(measure(model.open(shape, defaults, forced), name, cases[0]))
    return result | {"rows": rows}
