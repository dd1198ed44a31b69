"""The `/v2` routes."""

from functools import partial

from qlstm import wire
from qlstm.api.http.endpoint import Action
from qlstm.api.v2 import metadata, schemas
from qlstm.api.v2.infer import v2_infer

_action = partial(Action, media_types=(wire.JSON,))
_OF_A_MODEL = {
    "/infer": {"POST": _action(v2_infer, schemas.V2InferReply, schemas.V2InferRequest)},
    "/ready": {"GET": _action(metadata.v2_model_ready, schemas.V2ModelReady)},
    "/config": {"GET": _action(metadata.v2_config, schemas.V2Config)},
    "": {"GET": _action(metadata.v2_model, schemas.V2Model)},
}

V2_ROUTES: dict[str, dict[str, Action]] = {
    **{
        model + end: actions
        for end, actions in _OF_A_MODEL.items()
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    },
    "/v2": {"GET": _action(metadata.v2_server, schemas.V2Server)},
    "/v2/health/live": {"GET": _action(metadata.v2_live, schemas.V2Live, public=True)},
    "/v2/health/ready": {"GET": _action(metadata.v2_ready, schemas.V2Ready, public=True)},
}
