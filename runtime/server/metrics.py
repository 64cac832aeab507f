"""The Prometheus metrics. No label holds anything that a client chose."""

from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"mdha_{name}", text, labels or ["model"], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"mdha_{name}", text, ["model"], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"mdha_{name}", text, ["model"], registry=registry, buckets=buckets)

        self.requests = counter("requests", "Finished HTTP requests.", "route", "status")
        self.errors = counter("errors", "Failed requests, also those that failed while streaming.", "code")
        self.first_token = histogram("time_to_first_token_seconds", "From the queue to the first token.")
        self.per_token = histogram("time_per_token_seconds", "Between the tokens of a request.")
        self.batch_rows = histogram("batch_rows", "Rows in a stateless model's run.", (1, 2, 4, 8, 16, 32, 64))
        self.queued = gauge("queue_depth", "Requests that wait for their turn.")
        self.running = gauge("running_requests", "Requests that are being computed.")
        self.slots = gauge("slots_in_use", "Sequence slots that hold state.")
        self.cache_bytes = gauge("prefix_cache_bytes", "The prefix cache's size.")
        self.cache_hits = counter("prefix_cache_hits", "Prompts that began in the prefix cache.")
        self.cached_tokens = counter("prefix_cache_hit_tokens", "Prompt tokens taken from the prefix cache.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generated_tokens = counter("generated_tokens", "Generated tokens.")


def by_replica(collected: dict[str, list[Metric]]) -> bytes:
    """Several servers' metrics as one page. A `replica` label keeps them apart, so each counter only rises."""
    merged: dict[str, Metric] = {}
    for replica, families in sorted(collected.items()):
        for family in families:
            samples = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples
            samples += [sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples]
    return generate_latest(SimpleNamespace(collect=merged.values))
