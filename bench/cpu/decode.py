"""Times decoding beside llama.cpp, on the same weights.

    pip install gguf llama-cpp-python   # from source, so that it is built for this CPU
    python bench/cpu/decode.py [--model M|moe] [--batch 1 32] [--kinds NVFP4 Q4_0] [--cache DIR]

The model is exported under `nvfp4` and rewritten as GGUF. `moe` is two layers of Qwen3-30B-A3B with random
weights, and a vocabulary cut in the same proportion so that the head keeps its share. The log-probs are
compared first. llama.cpp takes the faster of its two kinds of attention, and its time leaves out sampling.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf_file
import llama_cpp as llama
import machine
import numpy as np

import halfbyte as hb
from halfbyte import _core
from halfbyte._bench.model import QWEN3_30B_A3B

MOE = QWEN3_30B_A3B | {"num_hidden_layers": 2, "vocab_size": 6336, "eos_token_id": None}
LEAST_CORRELATION = {"NVFP4": 0.99, "Q4_0": 0.9}
QUIET = llama.llama_log_callback(lambda *_: None)


def export(model: str, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if model == "moe":
            import transformers

            transformers.set_seed(0)
            config = transformers.AutoConfig.for_model(**MOE)
            transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
            model = folder
        flags = [f"--model={model}", "--format=modelopt", "--recipe=nvfp4", "--device=cpu", f"--out={out}"]
        subprocess.run([sys.executable, "-m", "halfbyte", "export", *flags], check=True, capture_output=True)


class Peer:
    """A llama.cpp context of `batch` sequences."""

    def __init__(self, model: int, batch: int, length: int, threads: int, flash: bool) -> None:
        options = llama.llama_context_default_params()
        options.n_seq_max, options.n_ctx = batch, batch * length
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self.context = llama.llama_init_from_model(model, options)
        self.rows = llama.llama_batch_init(max(batch, length), 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.batch, self.dice = batch, np.random.default_rng(0)

    def close(self) -> None:
        llama.llama_batch_free(self.rows)
        llama.llama_free(self.context)

    def run(self, entries: list[tuple[int, int, int]], *, logits: bool = True) -> float:
        """Entries are (sequence, position, token). Returns the seconds spent in llama.cpp."""
        rows = self.rows
        rows.n_tokens = len(entries)
        for row, (sequence, position, token) in enumerate(entries):
            rows.token[row], rows.pos[row], rows.logits[row] = token, position, logits
            rows.n_seq_id[row], rows.seq_id[row][0] = 1, sequence
        start = time.perf_counter()
        if llama.llama_decode(self.context, rows) != 0:
            sys.exit("llama_decode failed")
        llama.llama_synchronize(self.context)
        return time.perf_counter() - start

    def draw(self) -> int:
        return int(self.dice.integers(self.vocabulary))

    def score(self, tokens: list[int]) -> np.ndarray:
        self.run([(0, position, token) for position, token in enumerate(tokens[:-1])])
        logits = np.ctypeslib.as_array(
            llama.llama_get_logits(self.context), (len(tokens) - 1, self.vocabulary)
        )
        return logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, 1)

    def prefill(self, length: int, *, distinct: bool) -> None:
        """Only an MoE needs distinct contexts, which spread over its experts. Copies save time."""
        for sequence in range(self.batch):
            if distinct or sequence == 0:
                self.run([(sequence, position, self.draw()) for position in range(length)], logits=False)
            else:
                llama.llama_memory_seq_cp(llama.llama_get_memory(self.context), 0, sequence, -1, -1)

    def step_seconds(self, start: int, steps: int) -> float:
        """From position `start`, after one step to warm up."""
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), -1, start, -1)
        times = [
            self.run([(sequence, position, self.draw()) for sequence in range(self.batch)])
            for position in range(start, start + steps + 1)
        ]
        return sum(times[1:]) / steps


def load_peer(folder: Path, kind: str, threads: int) -> int:
    """Checks it against Halfbyte with BF16 activations, which llama.cpp's 8-bit ones are close to."""
    path = folder / f"{kind}.gguf"
    if not path.exists():
        gguf_file.write(folder, path.with_suffix(".part"), gguf_file.Kind[kind])
        path.with_suffix(".part").rename(path)
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {path}")
    policy = hb.Policy.load(folder, device="cpu", set={"recipe.activation_scope": "none"})
    ours = policy.generate([[100]], max_tokens=48, ignore_eos=True)[0]
    peer = Peer(model, 1, 64, threads, flash=False)
    correlation = np.corrcoef(peer.score([100, *ours.tokens]), ours.logprobs)[0, 1]
    peer.close()
    print(f"llama.cpp in {kind}: the correlation of its log-probs with Halfbyte's is {correlation:.4f}")
    if not correlation > LEAST_CORRELATION[kind]:
        sys.exit("the two are not running the same model")
    return model


def compare(engine: _core.Engine, models: dict[str, int], batch: int, arguments: argparse.Namespace) -> None:
    steps = max(64 // batch, 8)
    start = arguments.context - steps // 2
    peers = {
        (kind, flash): Peer(model, batch, start + steps + 1, arguments.threads, flash)
        for kind, model in models.items()
        for flash in (False, True)
    }
    is_sparse = "moe_intermediate_size" in (arguments.folder / "config.json").read_text()
    for peer in peers.values():
        peer.prefill(start, distinct=is_sparse)
    ours, theirs = [], {key: [] for key in peers}
    for _ in range(arguments.rounds):
        ours.append(_core.bench_decode(engine, batch, arguments.context, steps))
        for key, peer in peers.items():
            theirs[key].append(batch / peer.step_seconds(start, steps))
    rate = median(row["tokens_per_second"] for row in ours)
    bytes_a_step = ours[-1]["weight_bytes"] + ours[-1]["kv_bytes"]
    limit = batch * machine.read_bytes_per_second(arguments.threads) / bytes_a_step
    print(f"Batch {batch}: Halfbyte {rate:.1f} tokens/s; a scan of the bytes that it reads, {limit:.1f}")
    for kind in models:
        best = max(median(theirs[kind, flash]) for flash in (False, True))
        print(f"  llama.cpp in {kind}: {best:.1f} tokens/s; speed-up {rate / best:.2f}", flush=True)
    for peer in peers.values():
        peer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 32])
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--kinds", nargs="*", default=list(LEAST_CORRELATION), choices=LEAST_CORRELATION)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=machine.CORES)
    parser.add_argument("--kernels", default="", choices=_core.cpu_kernel_families())
    parser.add_argument("--cache", type=Path, default=Path("build/bench"), help="Keeps the converted models.")
    arguments = parser.parse_args()
    folder = arguments.folder = arguments.cache / Path(arguments.model).name
    if not (folder / "config.json").exists():
        export(arguments.model, folder)
    settings = _core.Settings(json.dumps({"engine": {"device": "cpu", "threads": arguments.threads}}))
    engine = _core.Engine.open(folder, settings, options=_core.BackendOptions(arguments.kernels))

    llama.llama_log_set(QUIET, ctypes.c_void_p())
    llama.llama_backend_init()
    print(f"{machine.cpu_name()}; Halfbyte on {engine.device}")
    print(f"llama-cpp-python {llama.__version__}; {llama.llama_print_system_info().decode()}")
    models = {kind: load_peer(folder, kind, arguments.threads) for kind in arguments.kinds}
    for batch in arguments.batch:
        compare(engine, models, batch, arguments)


if __name__ == "__main__":
    main()
