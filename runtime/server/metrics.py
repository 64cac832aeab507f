"""The Prometheus metrics. No label holds anything that a client chose."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily

if TYPE_CHECKING:
    from .workers import Worker

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_GAUGES = {
    "queue_depth": "Requests that wait for their turn.",
    "running_requests": "Requests that are being computed.",
    "slots_in_use": "Sequence slots that hold state.",
    "prefix_cache_bytes": "The prefix cache's size.",
}
Workers = Callable[[], list["Worker"]]


class Metrics:
    def __init__(self, serving: Workers, retiring: Workers) -> None:
        self._serving, self._retiring = serving, retiring
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"mdha_{name}", text, labels or ["model"], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"mdha_{name}", text, ["model"], registry=registry, buckets=buckets)

        self.requests = counter("requests", "Finished HTTP requests.", "route", "status")
        self.errors = counter("errors", "Failed requests, also those that failed while streaming.", "code")
        self.model_requests = counter("model_requests", "Finished requests for a model.", "model", "route", "status")
        self.model_errors = counter("model_errors", "Failed requests for a model.", "model", "code")
        self.seconds = histogram("request_seconds", "From a request's headers to its end.")
        self.reloads = counter("reloads", "Reloads that were done, or failed.", "model", "result")
        self.first_token = histogram("time_to_first_token_seconds", "From the queue to the first token.")
        self.per_token = histogram("time_per_token_seconds", "Between the tokens of a request.")
        self.batch_rows = histogram("batch_rows", "Rows in a stateless model's run.", (1, 2, 4, 8, 16, 32, 64))
        self.cache_hits = counter("prefix_cache_hits", "Prompts that began in the prefix cache.")
        self.cached_tokens = counter("prefix_cache_hit_tokens", "Prompt tokens taken from the prefix cache.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generated_tokens = counter("generated_tokens", "Generated tokens.")

    def collect(self) -> Iterator[Metric]:
        """What is read from the workers. The gauges also count those that a reload has replaced, until they close."""
        serving, info = self._serving(), InfoMetricFamily("mdha_model", "What answers new requests.")
        for worker in serving:
            labels = worker.facts | {"label": worker.label or "", "simulated": str(worker.facts["simulated"]).lower()}
            info.add_metric([], labels)
        yield info
        found = [(worker.name, worker.gauges()) for worker in dict.fromkeys(serving + self._retiring())]
        for name, text in _GAUGES.items():
            family = GaugeMetricFamily(f"mdha_{name}", text, labels=["model"])
            for model in dict.fromkeys(model for model, values in found if name in values):
                family.add_metric([model], sum(values[name] for other, values in found if other == model))
            yield family


def by_replica(collected: dict[str, list[Metric]]) -> bytes:
    """Several servers' metrics as one page. A `replica` label keeps them apart, so each counter only rises."""
    merged: dict[str, Metric] = {}
    for replica, families in sorted(collected.items()):
        for family in families:
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples += [sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples]
    return generate_latest(SimpleNamespace(collect=merged.values))
