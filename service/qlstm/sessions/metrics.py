"""Prometheus metrics of the sessions and their device. No label holds a session id or a tensor."""

from importlib.metadata import version

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        build = Gauge("qlstm_build_info", "The server's version", ["version"], registry=registry)
        build.labels(version("qlstm-serve")).set(1)
        self.steps = Counter("qlstm_steps", "Steps computed", ["model"], registry=registry)
        self.batch_sessions = Histogram(
            "qlstm_batch_sessions", "Sessions in a batch", buckets=[2**n for n in range(14)], registry=registry
        )
        self.batch_seconds = Histogram(
            "qlstm_batch_seconds", "From filling a batch to having its results", buckets=SECONDS, registry=registry
        )
        self.queue_seconds = Histogram(
            "qlstm_queue_wait_seconds",
            "How long a batch's oldest new request waited",
            buckets=SECONDS,
            registry=registry,
        )
        self.busy_seconds = Counter("qlstm_device_busy_seconds", "Time with a batch on the device", registry=registry)
        self._team_stalls = Counter(
            "qlstm_team_stalls", "Times that a team of work-groups gave up and its batches ran again", registry=registry
        )
        self._stalls_counted = 0
        self.versions = Gauge("qlstm_model_versions", "Model versions on the device", registry=registry)
        self.broken = Gauge("qlstm_models_broken", "Bundles in the folder that did not load", registry=registry)
        self.kernels_building = Gauge(
            "qlstm_kernels_building", "Quicker kernels that served models are still waiting for", registry=registry
        )
        self.rows_used = Gauge("qlstm_pool_rows_used", "Rows in use in the state pool", ["model"], registry=registry)
        self.sessions = Gauge("qlstm_sessions", "Open sessions", registry=registry)
        self.queue = Gauge("qlstm_queue_requests", "Requests accepted and not yet answered", registry=registry)
        self.queue_bytes = Gauge("qlstm_queue_bytes", "Input and output of those requests", registry=registry)
        self.answer_bytes = Gauge("qlstm_kept_answer_bytes", "Sequence answers kept for retries", registry=registry)
        self.device = Gauge("qlstm_device_info", "The device in use", ["name", "kind", "kernels"], registry=registry)
        self.resident = Gauge("qlstm_sessions_resident", "Open sessions on the device", registry=registry)
        self.parked = Gauge("qlstm_sessions_parked", "Open sessions that are not", registry=registry)
        self.expired = Counter("qlstm_sessions_expired", "Sessions that went unused too long", registry=registry)
        self.fenced = Counter(
            "qlstm_sessions_fenced", "Requests that met a stale copy and ran again", registry=registry
        )
        self.checkpoint_age = Gauge(
            "qlstm_checkpoint_age_seconds", "The longest that a stream's steps have awaited saving", registry=registry
        )
        self.capacity_used = Gauge(
            "qlstm_capacity_used", "How full the server is; at 1 it refuses streams", ["resource"], registry=registry
        )
        self.streams_refused = Counter("qlstm_streams_refused", "Sessions refused for capacity", registry=registry)
        self.streams_ended = Counter("qlstm_streams_ended", "Streams ended to keep others on time", registry=registry)
        self.workers = Gauge("qlstm_workers", "Workers that take connections", registry=registry)
        self.worker_deaths = Counter("qlstm_worker_deaths", "Workers that ended unasked", registry=registry)
        self.store_errors = Counter("qlstm_store_errors", "Calls to the state store that failed", registry=registry)
        self.store_failing = Gauge("qlstm_store_failing", "1 while the state store fails or hangs", registry=registry)
        self.store_seconds = Histogram(
            "qlstm_store_seconds", "Calls to the state store", ["call"], buckets=SECONDS, registry=registry
        )

    def note_team_stalls(self, total: int) -> None:
        self._team_stalls.inc(total - self._stalls_counted)
        self._stalls_counted = total
