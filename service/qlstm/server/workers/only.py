"""The only worker of a server, which runs on the engine's own event loop."""

from qlstm.api.service import Service
from qlstm.api.web_server import WebServer
from qlstm.server.link import Links, connect_directly
from qlstm.server.settings import Settings


class OnlyWorker(WebServer):
    def __init__(self, links: Links, settings: Settings) -> None:
        tls = settings.tls.context if settings.tls else None
        super().__init__(Service(connect_directly(links), settings.limits, settings.access, tls))

    async def reload(self, settings: Settings) -> None:
        self._service.reload(settings.access, settings.tls.context if settings.tls else None)
