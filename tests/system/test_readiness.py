"""The probes tell a load balancer when the store or the model folder is at fault, and when it is mended."""

from client_models import MODEL
from qlstm.model import write_bundle
from redis_server import RedisServer
from serving import error_of, serve, wait_until

READY = ("/readyz", "/v2/health/ready", "/v2/models/small/ready")
QUICK_POLLS = "from qlstm.sessions.catalog import watcher; watcher.POLL_SECONDS = 0.05"


def test_an_idle_server_is_ready_only_while_its_store_works(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    with (
        RedisServer(tmp_path / "redis") as redis,
        serve(tmp_path, "--state", redis.url, "--max-sessions", 48) as server,
    ):
        redis.process.kill()
        redis.process.wait()
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        for path in (*READY, "/v1/sessions"):
            assert error_of(server.http.get(path), 503)["code"] == "store_unavailable"
        assert server.http.get("/healthz").status_code == server.http.get("/v2/health/live").status_code == 200
        redis.start()
        wait_until(lambda: all(server.http.get(path).status_code == 200 for path in READY))


def test_a_broken_bundle_keeps_a_new_server_unready_and_leaves_a_serving_one_ready(tmp_path):
    def statuses():
        return [server.http.get(path).status_code for path in READY]

    good, bad = tmp_path / "small.safetensors", tmp_path / "bad.safetensors"
    write_bundle(MODEL, good)
    bad.write_bytes(b"cut off")
    with serve(tmp_path, "--max-sessions", 48, prelude=QUICK_POLLS) as server:
        assert statuses() == [503, 503, 200] and "bad" in error_of(server.http.get("/readyz"), 503)["error"]
        bad.unlink()
        wait_until(lambda: statuses() == [200, 200, 200] and not server.metric("qlstm_models_broken"))
        bad.write_bytes(b"cut off")
        wait_until(lambda: server.metric("qlstm_models_broken"))
        assert statuses() == [200, 200, 200]
        good.unlink()
        wait_until(lambda: statuses() == [503, 503, 404])  # All of its bundles are broken.
        bad.unlink()
        wait_until(lambda: statuses() == [200, 200, 404])  # Its open sessions go on.


def test_a_server_is_not_ready_before_its_first_model(tmp_path):
    with serve(tmp_path, "--max-sessions", 48, prelude=QUICK_POLLS) as server:
        assert "no model" in error_of(server.http.get("/readyz"), 503)["error"]
        write_bundle(MODEL, tmp_path / "small.safetensors")
        wait_until(lambda: server.http.get("/readyz").status_code == 200)
