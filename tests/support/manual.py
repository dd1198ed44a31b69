"""Reads the examples in the manual's pages."""

import re
import textwrap

BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
FRAMEWORK = re.compile(r"^(?:import|from) (?:qlstm\.voice\.)?(torch|keras|pipecat|livekit)\b", re.MULTILINE)


def program_of(page):
    """The Python blocks that need no framework, each on its own lines, so that a traceback points into the page."""
    text = page.read_text("utf-8")
    program = ""
    for block in BLOCK.finditer(text):
        if block[1] == "python" and not FRAMEWORK.search(block[2]):
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + textwrap.dedent(block[2])
    return program
