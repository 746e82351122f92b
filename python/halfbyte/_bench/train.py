from halfbyte import _core
from halfbyte._bench import peers
from halfbyte._bench.model import BenchModel, Row, heading
from halfbyte._plan import describe_plan
from halfbyte._records import with_counts


def run(model: BenchModel, sequences: int, length: int | None, *, with_peers: bool) -> Row:
    on_gpu = model.is_on_gpu()
    length = length or (8192 if on_gpu else 256)
    shape = model.shape(8 if on_gpu else 1)
    defaults = {"rl.prompts": 1, "rl.group": sequences, "sampling.max_tokens": length}
    engine = model.open(shape, defaults, training=True)
    result = heading(model, shape, engine) | {"plan": describe_plan(engine.plan)}
    row = with_counts(_core.bench_train(engine, sequences, length), ["tokens"])
    del engine
    if with_peers and on_gpu and "lora" not in result and peers.are_installed("torch", "transformers"):
        row["limit_tokens_per_second"] = row["tokens"] * peers.matmul_flops_per_second() / row["flops"]
        seconds = peers.transformers_seconds(shape, sequences, length)
        row |= {f"{name}_tokens_per_second": row["tokens"] / each for name, each in seconds.items()}
        row["speedup_over_transformers"] = seconds["transformers"] / row["seconds"]
        row["speedup_over_best_peer"] = min(seconds.values()) / row["seconds"]
    return result | {"rows": [row]}
