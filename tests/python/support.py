"""Small models and runs for the tests. Reward workers import this module, so it imports little itself."""

import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import halfbyte as hb

END = 256
PROMPTS = [{"prompt": f"Question {number}:", "answer": str(number)} for number in range(24)]
SMALL_RUN = {"steps": 4, "prompts": 2, "group": 4, "max_tokens": 6, "lr": 1e-3, "device": "cpu"}
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_RUN.items()]


def low_tokens(response, completion_ids):
    """A reward that varies within a group, and that a model with random weights can learn."""
    return sum(token < 128 for token in completion_ids) / len(completion_ids)


LOW_TOKENS = f"{__file__}:low_tokens"


def open_engine(folder, settings=None, *, training=False, random_seed=None, **options):
    """`settings` is {"section.key": value}; `options` are the back end's."""
    from halfbyte import _core
    from halfbyte._config import load_config

    native = load_config(None, {"model": folder}, {"engine.device": "cpu", **(settings or {})}).settings
    return _core.Engine.open(folder, native, training, random_seed, _core.BackendOptions(**options))


def sampling(**values):
    from halfbyte._config import native_settings

    return native_settings({"sampling": values}).sampling


def make_model(folder, **config):
    """The demo's model with random weights, and with no recorded recipe."""
    from halfbyte._demo.model import write_description

    write_description(folder, **{"num_key_value_heads": 1, "initializer_range": 0.1, **config})
    open_engine(folder, training=True, random_seed=0).save_model(folder)
    (folder / "halfbyte.json").unlink()
    return folder


def make_adapter(model, folder, seed=0, rank=5):
    """One whose B is not zero."""
    engine = open_engine(model, {"lora.rank": rank, "rl.seed": seed}, training=True)
    engine.supervise([[1, 2, 3]], [list(range(100))], 1e-2)
    engine.save_model(folder)
    return folder


def write_byte_fallback_tokenizer(folder):
    """As Llama 2's: it spells what it has no piece for in bytes, and drops a text's first space."""
    import tokenizers

    pieces = ["\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(left=1)])
    backend.save(str(folder / "tokenizer.json"))


class _Inline:
    """Stands in for a reward's process, which takes longer to start than a small run takes."""

    def __init__(self, make_service, *arguments):
        self._service = make_service(*arguments)

    def start(self):
        return self._service.describe()

    def send(self, request):
        self._replies = self._service.answer(request)

    def receive(self, timeout):
        return next(self._replies)

    def stop(self):
        pass

    cancel = stop


def train(model, out, **flags):
    """A small run. Returns its metrics. Unless a reward is given, it is graded in this process."""
    from unittest import mock

    with nullcontext() if "reward" in flags else mock.patch("halfbyte._rewards.pool.ServiceProcess", _Inline):
        hb.train(model=model, out=out, **{"data": PROMPTS, "reward": low_tokens, **SMALL_RUN, **flags})
    return read_rows(out / "metrics.jsonl")


def supervise(method, model, out, *, resume=False, set=(), **flags):
    """`halfbyte sft` or `halfbyte distill`, in this process. Returns its metrics."""
    from halfbyte._training.train import launch

    launch(method, None, {"model": model, "out": out, "device": "cpu", **flags}, set, resume)
    return read_rows(out / "metrics.jsonl")


def with_template(model, folder, template, end="<|endoftext|>"):
    """A copy of a model's folder with a chat template, whose turns end with the special token `end`."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    tokens = {"bos_token": "<|endoftext|>", "eos_token": end, "additional_special_tokens": [end]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def halfbyte(*arguments, **options):
    command = [sys.executable, "-m", "halfbyte", *map(str, arguments)]
    options = {"input": "", **options}
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def weights(out):
    return (out / "model" / "model.safetensors").read_bytes()


def untimed(rows):
    """Metrics without the figures that depend on the clock."""
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]
