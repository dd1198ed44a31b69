"""A folder whose files can lose all that was written to them since they were last synced.

Only contents are lost: creating, renaming and deleting a file count at once. A sync is whole or absent, never torn.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


class Disk:
    """A process that has `env` may write in `folder`."""

    def __init__(self, root):
        if sys.platform != "linux" or not shutil.which("cc"):
            pytest.skip("the model of power loss needs Linux and a C compiler")
        self.folder, self._synced, library = (root.resolve() / name for name in ("disk", "synced", "power_loss.so"))
        self.folder.mkdir(mode=0o700)
        self._synced.mkdir()
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        self.env = {"LD_PRELOAD": str(library), "DISK_FOLDER": str(self.folder), "DISK_SYNCED": str(self._synced)}

    def lose_power(self):
        """Call it once the process is dead."""
        for file in self.folder.iterdir():
            copy = self._synced / str(file.stat().st_ino)
            file.write_bytes(copy.read_bytes() if copy.exists() else b"")
