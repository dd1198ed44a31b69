"""The makers' files of the ready-made models: where each is published, and the check that it is the very file."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

import httpx

from qlstm.errors import MissingExtra, QlstmError

GITHUB_FILES = "https://raw.githubusercontent.com"
MAX_FILE_BYTES = 64 << 20
_TIMEOUT_SECONDS = 60


class PullFailed(QlstmError):
    code = "pull_failed"


@dataclass(frozen=True, kw_only=True)
class MakersFile:
    path: str  # in its wheel or repository
    sha256: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def origin(self) -> str:
        raise NotImplementedError

    def download(self) -> bytes:
        return self._checked(self._fetch(), self.origin)

    def read_from(self, folder: Path) -> bytes:
        path = folder / self.name
        if not path.is_file():
            raise PullFailed(f"there is no file {path}; expected a copy of {self.origin}")
        with path.open("rb") as file:
            return self._checked(file.read(MAX_FILE_BYTES), str(path))

    def _fetch(self) -> bytes:
        raise NotImplementedError

    def _checked(self, data: bytes, place: str) -> bytes:
        if (found := hashlib.sha256(data).hexdigest()) != self.sha256:
            makers = "" if place == self.origin else f", that of {self.origin}"
            raise PullFailed(f"{place} has the SHA-256 {found}; expected {self.sha256}{makers}")
        return data


@dataclass(frozen=True, kw_only=True)
class InWheel(MakersFile):
    """pip fetches it, so the user's index settings hold. Nothing is installed or run."""

    requirement: str

    @property
    def origin(self) -> str:
        return f"{self.path} in the wheel {self.requirement}"

    def _fetch(self) -> bytes:
        if find_spec("pip") is None:
            raise MissingExtra("pulling a model", "pip")
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-P", "-m", "pip", "--quiet", "--disable-pip-version-check"]
            options = ["--no-deps", "--only-binary", ":all:", "--dest", folder]
            # pip explains its own failures on standard error.
            if status := subprocess.run([*pip, "download", *options, self.requirement]).returncode:
                raise PullFailed(
                    f"pip could not download {self.requirement} (status {status}). Without a network, put its wheel "
                    "in a folder and set PIP_NO_INDEX=1 and PIP_FIND_LINKS to that folder, or put its "
                    f"{self.name} in a folder and run `qlstm pull` with --from FOLDER"
                )
            (wheel,) = Path(folder).glob("*.whl")
            try:
                with zipfile.ZipFile(wheel) as archive:
                    return archive.read(self.path)
            except (KeyError, zipfile.BadZipFile) as error:
                raise PullFailed(f"{wheel.name} has no readable {self.path}; expected the makers' wheel") from error


@dataclass(frozen=True, kw_only=True)
class OnGitHub(MakersFile):
    repository: str
    commit: str

    @property
    def origin(self) -> str:
        return f"{GITHUB_FILES}/{self.repository}/{self.commit}/{self.path}"

    def _fetch(self) -> bytes:
        data = bytearray()
        try:
            with httpx.stream("GET", self.origin, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
                if response.status_code != 200:
                    raise self._failure(f"status {response.status_code}")
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > MAX_FILE_BYTES:
                        raise self._failure(f"it sent more than {MAX_FILE_BYTES} bytes")
        except httpx.HTTPError as error:
            raise self._failure(str(error) or type(error).__name__) from error
        return bytes(data)

    def _failure(self, cause: str) -> PullFailed:
        return PullFailed(
            f"could not download {self.origin} ({cause}). Fetch it another way, put it in a folder, "
            "and add --from FOLDER"
        )
