"""Other libraries' times for the same work on the GPU. None of them is a dependency."""

import logging
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any

Offsets = Sequence[Sequence[int]]
"""For each layer, where each expert's rows begin."""

_log = logging.getLogger("halfbyte")


def are_installed(*names: str) -> bool:
    missing = [name for name in names if find_spec(name) is None]
    if missing:
        _log.info(f"{missing[0]} is not installed, so it is left out of the comparison")
    return not missing and bool(import_module("torch").cuda.is_available())


def expert_peers(shape: Mapping[str, Any]) -> dict[str, Callable[[Offsets], float]]:
    """Each gives the seconds for one layer's two products, on inputs that are already sorted by expert."""
    if not are_installed("torch"):
        return {}
    torch = import_module("torch")
    experts = shape.get("num_experts") or shape["num_local_experts"]
    hidden, width = shape["hidden_size"], shape["moe_intermediate_size"]
    weights = [
        torch.randn(experts, outputs, inputs, device="cuda", dtype=torch.bfloat16) * 0.02
        for outputs, inputs in ((2 * width, hidden), (hidden, width))
    ]
    peers = {"torch_bf16": _timer(weights, _grouped_mm, 0.01)}
    if are_installed("humming"):
        layouts = [_timer(weights, _humming(layout), 0.15) for layout in ("indexed", "grouped_contiguous")]
        peers["humming_w4a16"] = lambda offsets: min(time(offsets) for time in layouts)
    return peers


def _timer(weights: list[Any], prepare: Callable[[Any], Any], tolerance: float) -> Callable[[Offsets], float]:
    """`prepare(weight)` gives `bind(x, offsets)`, which gives a function that runs the product."""
    torch = import_module("torch")
    binders = [prepare(weight) for weight in weights]

    def time(layers: Offsets) -> float:
        calls = []
        for offsets in layers:
            for weight, bind in zip(weights, binders, strict=True):
                x = torch.randn(offsets[-1], weight.shape[2], device="cuda", dtype=torch.bfloat16)
                calls.append(bind(x, torch.tensor(offsets, device="cuda")))
                expected = weight[offsets.index(offsets[-1]) - 1].float() @ x[-1].float()
                error = (calls[-1]()[-1].float() - expected).norm() / expected.norm()
                if not error < tolerance:
                    raise RuntimeError(f"a peer's product is wrong: its relative error is {error:.3f}")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        return _seconds(graph.replay, repeats=5) / len(layers)

    return time


def _grouped_mm(weight: Any) -> Any:
    torch = import_module("torch")

    def bind(x: Any, offsets: Any) -> Any:
        ends = offsets[1:].int()
        return lambda: torch._grouped_mm(x, weight.transpose(1, 2), offs=ends)

    return bind


def _humming(layout: str) -> Callable[[Any], Any]:
    """NVFP4 weights under BF16 activations, with the library's own choice of kernel."""
    torch = import_module("torch")
    nvfp4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}

    def prepare(weight: Any) -> Any:
        experts, outputs, inputs = weight.shape
        layer = import_module("humming.layer").HummingLayer(
            outputs, inputs, dict(nvfp4), num_experts=experts, torch_dtype=torch.bfloat16
        )
        layer.cuda().load_from_unquantized(weight)
        layer.transform()

        def bind(x: Any, offsets: Any) -> Any:
            tuning = import_module("humming.tune").get_heuristics_config(
                layer.humming_config, shape_m=len(x), gemm_type=layout
            )
            choices = torch.repeat_interleave(offsets.diff()).int()[:, None]
            _, *tables = import_module("humming.testing.data").generate_moe_tensors(
                choices, experts, layout, tuning["block_shape"][0]
            )
            names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
            routing = dict(zip(names, tables, strict=True))
            return lambda: layer(x, compute_config={"gemm_type": layout}, tuning_config=tuning, **routing)

        return bind

    return prepare


def matmul_flops_per_second() -> float:
    """What a large BF16 product reaches: the limit for training."""
    torch = import_module("torch")
    size = 8192
    a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    return 2 * size**3 / _seconds(lambda: a @ b, repeats=20)


def transformers_seconds(shape: Mapping[str, Any], sequences: int, length: int) -> dict[str, float]:
    """Forward and backward in BF16, with grouped expert products and fused attention.

    Where Liger (Hsu et al.) is installed, also with its fused loss, norms and rotation, and then its experts.
    """
    torch, transformers = import_module("torch"), import_module("transformers")
    config = transformers.AutoConfig.for_model(**shape).get_text_config()
    config.use_cache = False
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (sequences, length), device="cuda")

    def step() -> Any:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    expected, seconds = step(), {"transformers": _seconds(step, repeats=1)}
    liger = import_module("liger_kernel.transformers") if are_installed("liger_kernel") else None
    if patch := getattr(liger, f"apply_liger_kernel_to_{config.model_type}", None):
        for name, has_own_mlps in (("liger", False), ("liger_mlps", True)):
            so_far = ", ".join(f"{peer} {each:.4f} s" for peer, each in seconds.items())
            _log.info(f"{so_far}; {name} is next" + (", and tunes its kernels for minutes" * has_own_mlps))
            patch(model=model, swiglu=has_own_mlps)
            if not abs((loss := step()) - expected) < 0.01 * expected:
                raise RuntimeError(f"a peer's loss is wrong: {loss:.3f} for {expected:.3f}")
            seconds[name] = _seconds(step, repeats=1)
    return seconds


def _seconds(work: Callable[[], object], repeats: int) -> float:
    torch = import_module("torch")
    times = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / 1000 / repeats)
    return median(times[1:])
