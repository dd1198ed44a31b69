"""The console: the page at /. It asks for a key itself, where the server needs one."""

from importlib.resources import files

from fastapi import APIRouter

from qlstm.api.http.pages import page_router


def pages() -> APIRouter:
    paths = {f"/console/{file.name}": file for file in files(__name__).iterdir()}
    paths["/"] = paths.pop("/console/index.html")
    return page_router(paths, "img-src 'self'")
