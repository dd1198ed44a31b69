"""A store behaves the same in a process of its own."""

from functools import partial

import numpy as np
import pytest

from qlstm.server.store_process import StoreProcess
from qlstm.sessions.store import MissingBundle, UnusableStore, Write, open_store
from qlstm.sessions.store.checksums import version_of
from qlstm.sessions.store.interface import PART_BYTES

VERSION = version_of(b"bundle")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with StoreProcess(partial(open_store, tmp_path_factory.mktemp("state") / "state.db"), "json", "info") as store:
        store.put_bundle(VERSION, b"bundle")
        yield store


@pytest.mark.parametrize("parts_ahead", [0, 2, 4])
def test_a_long_answer_is_whole_however_much_was_written_ahead(store, parts_ahead):
    answer = np.random.default_rng(parts_ahead).integers(0, 256, 3 * PART_BYTES + 5, np.uint8)
    (claim,) = store.claim(["/a"])
    assert [store.write_ahead(answer.data) for _ in range(parts_ahead)] == [False, False, False, True][:parts_ahead]
    assert not store.commit([Write("/a", claim.epoch, VERSION, 4e9, b"state", answer.data)])
    assert store.claim(["/a"])[0].record == (VERSION, 4e9, b"state", answer.tobytes())


def test_errors_keep_their_kind_and_leave_the_store_working(store):
    (claim,) = store.claim(["/b"])
    with pytest.raises(MissingBundle) as missing:
        store.commit([Write("/b", claim.epoch, "0" * 16, 4e9, b"state")])
    assert missing.value.version == "0" * 16
    with pytest.raises(TypeError):
        store.commit([Write("/b", claim.epoch, VERSION, 4e9, (byte for byte in b"no record"))])
    assert store.commit([Write("/b", claim.epoch - 1, VERSION, 4e9, b"state")]) == {"/b"}
    with pytest.raises(UnusableStore, match="another process uses"):
        StoreProcess(partial(open_store, store.location), "json", "info")
