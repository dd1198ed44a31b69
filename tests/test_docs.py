"""The manual's Python examples run. A page is one program, so a block may use what an earlier one made."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from serving import serve

ROOT = Path(__file__).parents[1]
ADDRESS = "127.0.0.1:8000"  # In the examples, where it stands for a server started with --demo
PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def program_of(page):
    """The page's Python blocks, each on the lines where it stands, so that a traceback points into the page."""
    text = page.read_text(encoding="utf-8")
    program = ""
    for block in PYTHON_BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + textwrap.dedent(block[1])
    return program


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if program_of(page)]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("demo"), "--demo", "--max-sessions", 64) as server:
        yield server


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, request):
    program = program_of(page)
    if ADDRESS in program:
        program = program.replace(ADDRESS, request.getfixturevalue("demo").url.removeprefix("http://"))
    (tmp_path / "models").mkdir()  # As in a checkout.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program, encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
