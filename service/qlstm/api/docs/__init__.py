"""The page at /docs: Swagger UI, from an installed package, with examples for the served models."""

from importlib.resources import files

from fastapi import APIRouter

from qlstm.api.http.pages import page_router


def pages() -> APIRouter:
    own, swagger = files(__name__), files("fastapi_swagger.resources")
    paths = {f"/docs/{file.name}": file for file in (*own.iterdir(), *swagger.iterdir())}
    paths["/docs"] = paths.pop("/docs/index.html")
    return page_router(paths, "img-src 'self' data:")  # Swagger UI's style sheet holds its icons.
