"""The probes tell a load balancer when the store fails, and when it is back."""

from client_models import MODEL
from qlstm.model import write_bundle
from redis_server import RedisServer
from serving import error_of, serve, wait_until

READY = ("/readyz", "/v2/health/ready", "/v2/models/small/ready")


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
