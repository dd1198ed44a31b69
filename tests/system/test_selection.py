"""The suite's own rules: no test falls between the two targets, and none skips unseen."""

import os

import pytest

import selection

MARKED = """
import pytest
def test_plain(): pass
@pytest.mark.slow
def test_sweep(): pass
@pytest.mark.peer
def test_peer(): pass
@pytest.mark.as_root
def test_root(): pass
"""
SKIPPING = f"""
import pytest
@pytest.fixture
def shared(): pytest.skip({selection.NO_SHARED!r})
def test_shared(shared): pass
@pytest.mark.exactness
def test_exact(shared): pass
def test_gpu(): pytest.skip({selection.NO_GPU!r})
@pytest.mark.skipif(True, reason="a program is absent")
def test_program(): pass
def test_package(): pytest.importorskip("no_such_package")
"""


@pytest.fixture
def run(pytester):
    pytester.makeini("[pytest]\nmarkers = exactness")
    return lambda *arguments: pytester.inline_run(*arguments, plugins=[selection]).listoutcomes()


def names(reports):
    return {report.nodeid.rpartition("test_")[2] for report in reports}


@pytest.mark.parametrize(
    ("arguments", "user", "expected"),
    [
        ("", 0, {"plain", "sweep", "root"}),
        ("--quick", 0, {"plain", "root"}),
        ("--quick -x", 1000, {"plain"}),
        ("-m slow", 0, {"sweep"}),
        ("--quick test_marked.py", 1000, {"plain", "sweep"}),
        ("--quick -k sweep", 0, {"sweep"}),
        ("--quick -m slow", 0, {"sweep"}),
        ("--quick -m peer", 0, {"peer"}),
    ],
)
def test_which_tests_run(pytester, run, monkeypatch, arguments, user, expected):
    monkeypatch.setattr(os, "geteuid", lambda: user, raising=False)
    pytester.makepyfile(test_marked=MARKED)
    passed, skipped, failed = run(*arguments.split())
    assert (names(passed), skipped, failed) == (expected, [], [])


@pytest.mark.parametrize(
    ("rule", "expected"), [("", set()), ("ci", {"program", "package", "file.py"}), ("1", {"exact", "file.py"})]
)
def test_which_skips_fail(pytester, run, monkeypatch, rule, expected):
    pytester.makepyfile(test_skipping=SKIPPING, test_file="import pytest; pytest.importorskip('no_such_package')")
    with monkeypatch.context() as patch:
        patch.setenv("QLSTM_NO_SKIPS", rule)
        _, skipped, failed = run("--continue-on-collection-errors")
    assert names(failed) == expected and len(skipped) + len(failed) == 6
