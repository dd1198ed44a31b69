"""Errors that users see. Each carries a stable code and the HTTP status that fits it."""


class QlstmError(Exception):
    """The base of every error that qlstm raises on purpose."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class InvalidInput(QlstmError, ValueError):
    """Input that was decoded but does not fit the model or the call."""

    status = 422
    code = "invalid_input"


class InvalidModel(QlstmError, ValueError):
    """A layer, bundle or source file that is malformed or cannot be served."""

    status = 422
    code = "invalid_model"


class DeviceError(QlstmError):
    """OpenCL is missing or broken, or failed while working."""

    status = 503
    code = "device_error"


class PoolFull(QlstmError):
    """The device state pool has too few free rows."""

    status = 503
    code = "pool_full"
