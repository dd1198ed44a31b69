"""Reads the API keys and the TLS certificate again."""

import logging
from dataclasses import replace

from qlstm.errors import QlstmError
from qlstm.server.settings import Certificate, Settings

log = logging.getLogger(__name__)

_FAILED = {"code": "reload_failed"}


def reloaded(settings: Settings) -> Settings:
    """Each keeps its old value if the new one is bad. So a bad certificate does not keep a revoked key alive."""
    try:
        settings = replace(settings, access=settings.keys.read())
    except (QlstmError, OSError) as error:
        log.error("Keeping the old API keys: %s", error, extra=_FAILED)
    try:
        settings = replace(settings, tls=settings.tls and Certificate(*settings.tls.files))
    except (QlstmError, OSError) as error:
        log.error("Keeping the old certificate: %s", error, extra=_FAILED)
    return settings
