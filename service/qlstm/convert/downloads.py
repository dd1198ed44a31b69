"""The makers' files of the ready-made models: where each is published, and the check that it is the very file."""

import gzip
import hashlib
import io
import subprocess
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx

from qlstm.errors import QlstmError

GITHUB_FILES = "https://raw.githubusercontent.com"
MAX_FILE_BYTES = 64 << 20
_TIMEOUT_SECONDS = 60


class PullFailed(QlstmError):
    code = "pull_failed"


class _Unreachable(Exception):
    """A download over HTTP failed. The message is the cause."""


@dataclass(frozen=True, kw_only=True)
class MakersFile:
    path: str  # in its wheel, repository or archive
    sha256: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def origin(self) -> str:
        raise NotImplementedError

    @property
    def download_name(self) -> str:
        """Files that come in one download have the same."""
        return self.origin

    def read_from(self, folder: Path) -> bytes:
        path = folder / self.name
        if not path.is_file():
            raise PullFailed(f"there is no file {path}; expected a copy of {self.origin}")
        return self._checked(_read(path), str(path))

    def fetch(self) -> bytes:
        """The download, not yet checked."""
        raise NotImplementedError

    def take_from(self, download: bytes) -> bytes:
        return self._checked(download, self.origin)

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

    def fetch(self) -> bytes:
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

    def fetch(self) -> bytes:
        data = bytearray()
        try:
            with httpx.stream("GET", self.download_name, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
                if response.status_code != 200:
                    raise _Unreachable(f"status {response.status_code}")
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > MAX_FILE_BYTES:
                        raise _Unreachable(f"it sent more than {MAX_FILE_BYTES} bytes")
        except httpx.HTTPError as error:
            raise _Unreachable(str(error) or type(error).__name__) from error
        return bytes(data)


@dataclass(frozen=True, kw_only=True)
class InArchiveOnGitHub(OnGitHub):
    """It is read in memory, so no path in the archive is ever written to."""

    archive: str  # The path of a .tar.gz in the repository

    @property
    def origin(self) -> str:
        return f"{self.path} in {self.download_name}"

    @property
    def download_name(self) -> str:
        return f"{GITHUB_FILES}/{self.repository}/{self.commit}/{self.archive}"

    def read_from(self, folder: Path) -> bytes:
        """The folder may hold the archive, or the file itself."""
        archive = folder / PurePosixPath(self.archive).name
        return self._unpacked(_read(archive), str(archive)) if archive.is_file() else super().read_from(folder)

    def take_from(self, download: bytes) -> bytes:
        return self._unpacked(download, self.download_name)

    def _unpacked(self, packed: bytes, place: str) -> bytes:
        try:
            tar = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(MAX_FILE_BYTES)
            with tarfile.open(fileobj=io.BytesIO(tar), mode="r:") as archive:
                file = archive.extractfile(self.path)
                data = file.read(MAX_FILE_BYTES) if file else b""
        except (KeyError, EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
            raise PullFailed(f"{place} has no readable {self.path}; expected the makers' archive") from error
        return self._checked(data, f"{self.path} in {place}")


def download(files: Sequence[MakersFile]) -> dict[str, bytes]:
    """The checked files by name. An archive that holds several is fetched once."""
    fetched: dict[str, bytes] = {}
    checked = {}
    for file in files:
        if file.download_name not in fetched:
            try:
                fetched[file.download_name] = file.fetch()
            except _Unreachable as error:
                addresses = "\n  ".join(dict.fromkeys(each.download_name for each in files))
                raise PullFailed(
                    f"could not download {PurePosixPath(file.download_name).name} ({error}). "
                    f"Fetch the following another way, put it in a folder, and add --from FOLDER:\n  {addresses}"
                ) from error
        checked[file.name] = file.take_from(fetched[file.download_name])
    return checked


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)
