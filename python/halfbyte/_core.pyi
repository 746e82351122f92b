"""The C++ engine. Calls release the GIL, and an engine may be shared between threads."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Path: TypeAlias = str | PathLike[str]
_Batch: TypeAlias = Sequence[Sequence[int]]
_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]
_Bf16Bits: TypeAlias = NDArray[np.uint16]

# settings.cpp

class Sampling: ...

class Settings:
    def __init__(self, json: str = "{}") -> None:
        """Reads and checks {"section": {"key": value}}."""
    def to_json(self) -> str: ...
    def training_warnings(self) -> list[str]: ...
    @property
    def sampling(self) -> Sampling: ...

class BackendOptions:
    def __init__(self, kernels: str = "", poison: bool = False) -> None: ...

def recorded_settings(folder: _Path, /) -> Settings | None:
    """The defaults, under the recipe that a model's folder records."""

def nearest(word: str, candidates: Sequence[str], /) -> str: ...
def cpu_kernel_families() -> list[str]: ...
def gpu_is_present() -> bool: ...

# quantize.cpp

def quantize(
    x: _Floats,
    format: str,
    scope: str,
    four_over_six: bool,
    bound: int,
    error: str,
    error_path: str,
    device: str,
    options: BackendOptions = ...,
) -> tuple[_Bytes, _Bytes, _Floats | None, _Floats | None]:
    """Codes, scales, amax and decode scale."""

def dequantize(format: str, codes: _Bytes, scales: _Bytes, decode_scale: _Floats | None) -> _Floats: ...

# engine.cpp

class Rollout:
    @property
    def response(self) -> list[int]: ...
    @property
    def log_probs(self) -> _Floats: ...
    @property
    def versions(self) -> NDArray[np.int32]: ...
    @property
    def routes(self) -> NDArray[np.int16]:
        """After `Engine.record_routes`: [token, sparse layer, slot], flat, for every token but the last."""
    @property
    def truncated(self) -> bool: ...

class Engine:
    @staticmethod
    def open(
        folder: _Path,
        settings: Settings,
        training: bool = False,
        random_seed: int | None = None,
        options: BackendOptions = ...,
        longest_prompt: int = ...,
    ) -> Engine:
        """With `random_seed`, only the folder's config is read."""
    @property
    def settings(self) -> Settings: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def device(self) -> str: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def parameters(self) -> int: ...
    @property
    def plan(self) -> dict[str, Any]: ...
    @property
    def free_bytes(self) -> int: ...
    @property
    def state_bytes(self) -> int:
        """The size of a checkpoint."""
    def set_vocabulary(self, size: int, end_tokens: Sequence[int]) -> None: ...
    def generate(self, prompts: _Batch, sampling: Sampling, seed: int = 0) -> list[Rollout]: ...
    def score(self, prompts: _Batch, completions: _Batch, temperature: float = 1.0) -> list[_Floats]: ...
    def supervise(self, prompts: _Batch, completions: _Batch, learning_rate: float) -> float: ...
    def save_model(self, folder: _Path, /) -> None: ...

    # loop.cpp
    def start_loop(self, curriculum: Curriculum, /) -> Loop: ...
    def start_evaluation(
        self, curriculum: Curriculum, sampling: Sampling, samples: int, seed: int, /
    ) -> Evaluation: ...

    # inspection.cpp, for tests. The first three go by Hugging Face's names.
    def masters(self) -> dict[str, _Floats]: ...
    def gradients(self) -> dict[str, _Floats]: ...
    def published(self) -> dict[str, _Floats]:
        """The weights that forward reads, decoded."""
    def scorer_buffers(self) -> dict[str, NDArray[Any]]:
        """The trainer's buffers after its last micro-batch, whose rows come first. BF16 is widened."""
    def sampler_counters(self) -> dict[str, int]: ...
    def record_routes(self) -> None: ...
    def accumulate_likelihood(self, prompts: _Batch, completions: _Batch) -> float:
        """Adds the gradient of the completions' mean negative log-prob, and returns that loss."""
    def update(self, learning_rate: float, /) -> float:
        """Applies and zeroes the gradient, and returns its norm."""

# loop.cpp; include/halfbyte/loop.h describes these.

class Curriculum:
    def __init__(self, prompts: int, longest_prompt: int) -> None: ...

class PromptWanted:
    ticket: int
    prompt: int
    epoch: int

class Turn:
    ticket: int
    sample: int
    tokens: list[int]
    truncated: bool

class Events:
    wanted: list[PromptWanted]
    turns: list[Turn]
    update: dict[str, float] | None
    trained: list[int]
    discarded: list[int]
    idle: bool
    done: bool

class EpisodeLoop:
    @property
    def awaits_caller(self) -> bool: ...
    def step(self) -> Events: ...
    def begin_all(self, ticket: int, prompt: Sequence[int], limits: Sequence[int] = ...) -> None: ...
    def begin(self, ticket: int, sample: int, prompt: Sequence[int], role: int = 0) -> None: ...
    def extend(self, ticket: int, sample: int, tokens: Sequence[int]) -> bool: ...
    def finish(self, ticket: int, sample: int, reward: float) -> None: ...

class Loop(EpisodeLoop):
    def __init__(self, host: Engine | Cluster, curriculum: Curriculum) -> None: ...
    @property
    def steps_taken(self) -> int: ...
    @property
    def is_updating(self) -> bool: ...
    def restart_clock(self) -> None: ...
    def start_saving(self, folder: _Path, /) -> None: ...
    def is_saved(self, wait: bool) -> bool: ...
    def resume(self, folder: _Path, /) -> None: ...

class Evaluation(EpisodeLoop):
    def __init__(
        self, host: Engine | Cluster, curriculum: Curriculum, sampling: Sampling, samples: int, seed: int
    ) -> None: ...

# cluster.cpp; src/cluster describes these. One thread may use a worker at a time.

class RolloutWorker:
    def __init__(self, spec: bytes) -> None: ...
    def exchange(self, body: bytes, blobs: Sequence[_Bytes]) -> tuple[bytes, list[_Bytes]]: ...

class TrainerWorker:
    def __init__(self, nccl_library: str) -> None: ...
    def exchange(self, body: bytes, blobs: Sequence[_Bytes]) -> tuple[bytes, list[_Bytes]]: ...

class Call:
    worker: int
    body: bytes
    blobs: list[int]

class Cluster:
    spec: bytes
    settings: Settings
    is_busy: bool
    max_positions: int
    vocabulary: int
    parameters: int
    device: str
    state_bytes: int
    plan: dict[str, Any]
    @staticmethod
    def open(
        folder: _Path,
        settings: Settings,
        trainers: int,
        random_seed: int | None,
        longest_prompt: int,
        vocabulary: int,
        end_tokens: Sequence[int],
    ) -> Cluster: ...
    def join_sampler(self) -> int: ...
    def lose_sampler(self, worker: int, /) -> None: ...
    def take_calls(self) -> list[Call]: ...
    def take_released(self) -> list[int]: ...
    def receive(self, worker: int, body: bytes, blobs: Sequence[int]) -> None: ...
    def start_saving_model(self, folder: _Path, /) -> None: ...

# export.cpp; src/export/export.h describes these.

class Drift:
    serving: str
    kl: float
    standard_error: float

class ExportReport:
    declares_activations: bool
    measured_tokens: int
    drifts: list[Drift]
    warnings: list[str]

def export_model(
    folder: _Path,
    settings: Settings,
    format: str,
    out: _Path,
    shard_bytes: int,
    prompts: _Batch,
    vocabulary: int,
    end_tokens: Sequence[int],
) -> ExportReport: ...
def stored_settings(folder: _Path, /) -> Settings | None:
    """The defaults, under the recipe that quantizes what a checkpoint holds in NVFP4 or MXFP8."""

# serving.cpp; src/serving/service.h describes these. Only `run` releases the GIL: no other call waits.

class Piece:
    tokens: list[int]
    log_probs: list[float]
    versions: list[int]
    alternatives: list[list[tuple[int, float]]]
    error: str
    finish: str
    """Empty, "stop" or "length"."""

class Service:
    def __init__(self, engine: Engine, capacity: int, takes_weights: bool) -> None: ...
    @property
    def context(self) -> int: ...
    @property
    def doorbell(self) -> int: ...
    def run(self) -> None: ...
    def stop(self) -> None: ...
    def submit(
        self, prompts: _Batch, sampling: Sampling, seed: int, alternatives: int, incremental: bool
    ) -> int | None: ...
    def cancel(self, stream: int, /) -> None: ...
    def load_weights(self, folder: _Path, version: int, /) -> None: ...
    def take_news(self) -> tuple[dict[int, Piece], bytes | None]: ...
    def status(self) -> dict[str, int]: ...

# losses.cpp, for tests

class TokenLoss:
    value: float
    gradient: float
    kl: float
    is_clipped: bool

def advantages(
    settings: Settings, rewards: Sequence[float], lengths: Sequence[int] = ..., roles: Sequence[int] = ...
) -> list[float]: ...
def response_loss(
    settings: Settings,
    advantage: float,
    current: Sequence[float],
    old: Sequence[float],
    sampled: Sequence[float],
    reference: Sequence[float] = ...,
) -> list[TokenLoss]:
    """Each token's loss, from its log-probs, before `token_shares` weighs it."""

def token_shares(settings: Settings, lengths: Sequence[int]) -> list[float]: ...

class Capacity:
    is_gpu: bool
    device_bytes: int
    host_bytes: int
    def __init__(self, is_gpu: bool, device_bytes: int, host_bytes: int) -> None: ...
    @staticmethod
    def free(settings: Settings, /) -> Capacity: ...

def plan(
    folder: _Path,
    settings: Settings,
    training: bool,
    capacity: Capacity,
    longest_prompt: int,
    trainers: int = 0,
) -> dict[str, Any]:
    """With `trainers`, that of the first of so many on a cluster."""

_Figures = dict[str, float]

def bench_copy(engine: Engine, /) -> float: ...
def bench_experts(engine: Engine, tokens: int, /) -> tuple[_Figures, list[list[int]]]: ...
def bench_decode(engine: Engine, batch: int, context: int, steps: int, /) -> _Figures: ...
def bench_publish(engine: Engine, /) -> _Figures: ...
def bench_train(engine: Engine, sequences: int, length: int, /) -> _Figures: ...
def bench_backward(
    engine: Engine, x: _Bf16Bits, weights: _Bf16Bits, d_y: _Bf16Bits, experts: int, nvfp4: bool, /
) -> tuple[float, _Bf16Bits, _Floats]:
    """Seconds, then d_x and d_weight, flat."""

def bench_loop(
    engine: Engine, prompt_tokens: int, median_length: float, sigma: float, steps: int, /
) -> list[_Figures]: ...

# audit.cpp

class AuditReport:
    recipes: list[tuple[str, _Figures]]
    layers: list[_Figures]
    backward: list[tuple[str, _Figures]]
    choices: list[tuple[str, _Figures]]
    last: list[int]
    sensitive: list[int]
    totals: _Figures
    settings: Settings
    """Its recipe keeps the sensitive layers."""

class Audit:
    steps_left: int
    report: AuditReport
    warnings: list[str]
    device: str
    def __init__(
        self,
        folder: _Path,
        settings: Settings,
        random_seed: int | None,
        prompts: _Batch,
        responses: _Batch,
        budget: int,
        /,
    ) -> None: ...
    @staticmethod
    def check(folder: _Path, settings: Settings, budget: int, /) -> None:
        """Refuses a recipe or a budget that no text would mend."""
    def step(self) -> None:
        """Does about one layer's work. One thread may use an audit at a time."""

# simulator.cpp

TIMELINE_STEPS: int

class Setup:
    card: str
    samplers: int
    trainers: int
    link: float
    host_memory: float
    prompt_tokens: int
    median_length: float
    sigma: float

class Outcome:
    totals: _Figures
    history: list[_Figures]
    timeline: list[tuple[int, float, float]]
    """A rollout's sampler, start and end."""

class Candidate:
    settings: Settings
    tokens_per_second: float
    speedup: float
    drift: float
    is_stable: bool
    is_on_frontier: bool
    is_best: bool

class Scenario:
    has_shared_experts: bool
    def __init__(self, config: str, origin: str, settings: Settings, setup: Setup, /) -> None: ...
    def simulate(self) -> Outcome: ...
    def explore(self, recipe: bool, max_staleness: bool, sync_every: bool) -> list[Candidate]:
        """Each flag lets that setting vary."""

def cards() -> dict[str, bool]:
    """Whether the engine was timed on each."""
