"""The server's metrics, for Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_FROM_STATUS = {
    "samples": ("samples", "Samples that are running or waiting."),
    "pages": ("kv_pages", "Pages of 64 tokens in the KV cache."),
    "pages_in_use": ("kv_pages_in_use", "Pages that a sample holds."),
    "version": ("weight_version", "The version of the weights."),
    "drawn_tokens": ("generated_tokens_total", "Tokens drawn."),
    "cached_tokens": ("cached_tokens_total", "Tokens that the prefix cache spared."),
    "preemptions": ("preemptions_total", "Times that a sample gave up its pages."),
}


class Metrics:
    def __init__(self) -> None:
        self._status: Mapping[str, int] = {}
        self._registry = own = CollectorRegistry()
        self.prompt_tokens = Counter("halfbyte_prompt_tokens", "Tokens of prompts.", registry=own)
        self._requests = Counter(
            "halfbyte_requests", "POST requests, by HTTP status.", ["status"], registry=own
        )
        self._seconds = Histogram(
            "halfbyte_request_seconds", "How long POST requests took.", buckets=_BUCKETS, registry=own
        )
        ProcessCollector(registry=own)
        own.register(self)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this for what the engine counts."""
        for key, (name, text) in _FROM_STATUS.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"halfbyte_{name}", text, self._status[key])

    def render(self, status: Mapping[str, int]) -> bytes:
        self._status = status
        return generate_latest(self._registry)
