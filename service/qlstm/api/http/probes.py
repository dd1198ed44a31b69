"""The probes and the metrics."""

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST

from qlstm.api.codec import Raw
from qlstm.api.http.messages import RawResponse, WireRequest
from qlstm.api.http.routing import TheService, bytes_content, new_router
from qlstm.api.schemas import HealthReply
from qlstm.api.service import Service
from qlstm.sessions.errors import Unavailable

router = new_router(public=True)


@router.get("/healthz", response_model=HealthReply)
async def health(request: WireRequest, service: TheService) -> Response:
    """200 while the device works, and 503 once the server needs a restart"""
    return await request.reply({"status": "ok", **(await service.engine.call.health())._asdict()})


@router.get("/readyz", response_model=HealthReply)
async def readiness(request: WireRequest, service: TheService, room: bool = False) -> Response:
    """200 while the server should get traffic. With `room`, only while it can also take a new stream or call"""
    await check_ready(service)
    if room:
        await service.engine.call.check_room()
    return await health(request, service)


@router.get("/metrics", response_class=Response, responses={200: bytes_content("text/plain")})
async def metrics(service: TheService) -> Response:
    """Metrics in Prometheus's text format"""
    return RawResponse(Raw(await service.engine.render_metrics(), CONTENT_TYPE_LATEST))


async def check_ready(service: Service) -> None:
    await check_accepting(service)
    await service.engine.call.check_models()


async def check_accepting(service: Service) -> None:
    await service.engine.call.check_ready()
    if service.draining:
        raise Unavailable("the server is shutting down")
