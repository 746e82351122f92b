from collections.abc import Sequence

from halfbyte import _core
from halfbyte._bench import peers
from halfbyte._bench.model import BenchModel, Row, heading
from halfbyte._records import with_counts


def run(model: BenchModel, token_counts: Sequence[int], *, with_peers: bool) -> Row:
    """Several layers take turns, so that even one token's experts do not stay in a cache."""
    on_gpu = model.is_on_gpu()
    shape = model.shape(8 if on_gpu else 2) | {"vocab_size": 64, "eos_token_id": None}
    engine = model.open(shape, {"recipe.keep_last_layers": 0})
    result = heading(model, shape, engine)
    rivals = peers.expert_peers(shape) if with_peers and on_gpu else {}
    rows = []
    for tokens in token_counts or ((1, 16, 64, 256, 512, 8192) if on_gpu else (1, 16, 64)):
        figures, offsets = _core.bench_experts(engine, tokens)
        row = with_counts(figures, ["tokens"])
        row["limit_seconds"] = row["weight_bytes"] / result["copy_bytes_per_second"]
        for name, time in rivals.items():
            row[f"{name}_seconds"] = seconds = time(offsets)
            row[f"speedup_over_{name}"] = seconds / row["gemm_seconds"]
        rows.append(row)
    return result | {"rows": rows}
