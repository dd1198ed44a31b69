"""Lets one piece of test code drive the blocking client or the asyncio one."""

import asyncio
import inspect
from contextlib import ExitStack, contextmanager

import pytest

import qlstm


class Waiting:
    """An object of the asyncio client, made to look like the blocking one's."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return (lambda *args, **options: self._wait(value(*args, **options))) if callable(value) else value

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *details):
        self.__getattr__("__aexit__")(*details)

    def _wait(self, result):
        assert inspect.isawaitable(result)
        result = self._runner.get_loop().run_until_complete(result)
        return Waiting(result, self._runner) if hasattr(result, "__aenter__") else result


@contextmanager
def either_client(kind, url, **options):
    if kind == "blocking":
        with qlstm.Client(url, **options) as client:
            yield client
    else:
        with asyncio.Runner() as runner, Waiting(qlstm.AsyncClient(url, **options), runner) as client:
            yield client


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with ExitStack() as clients:
        yield lambda url, **options: clients.enter_context(either_client(request.param, url, **options))


@pytest.fixture
def client(connect, server):
    return connect(server.url)
