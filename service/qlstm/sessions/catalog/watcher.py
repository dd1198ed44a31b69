"""Keeps a catalog in step with a folder of bundles. It polls, which also works on network and container mounts."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from qlstm.engine.builder import BuildStopped
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Bundle, parse_bundle
from qlstm.model.bundle import SUFFIX
from qlstm.sessions.catalog.versions import Catalog

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
COLLECT_POLLS = 30
_LOADS_AT_ONCE = 4  # Each holds several copies of its weights in memory for a while.
_SOURCES = (".tflite", ".onnx", ".keras", ".h5")

Stamp = tuple[int, ...]


class FolderWatcher:
    """Loads the folder at once. Later, a change counts when two polls in a row find the same."""

    def __init__(self, catalog: Catalog, folder: Path, save: Callable[[Bundle], None] | None = None) -> None:
        """`save` is called with each bundle before it is served."""
        if not folder.is_dir():
            raise InvalidInput(f"{folder} is not a folder; name the folder that holds your NAME.safetensors bundles")
        self._catalog, self._folder, self._save = catalog, folder, save
        self._handled: dict[Path, Stamp] = {}
        self._unreadable = False
        self._reporting = threading.Lock()
        self._seen = self._scan()
        self.poll()

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()
        threads = [
            threading.Thread(target=target, args=(stop,), name=name, daemon=True)
            for name, target in (("qlstm-watcher", self._watch), ("qlstm-arrivals", self._report_arrivals))
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            self._catalog.builder.stop()  # A stop must not wait for the compiler.
            for thread in threads:
                thread.join()

    def poll(self) -> None:
        try:
            before, self._seen = self._seen, self._scan()
        except OSError as error:
            if not self._unreadable:
                log.error("Cannot read the model folder, so the models stay as they are: %s", error)
            self._unreadable = True
            return
        self._unreadable = False
        for path in self._handled.keys() - self._seen.keys() - before.keys():
            del self._handled[path]
            if path.suffix.lower() == SUFFIX and self._catalog.withdraw(path.stem):
                log.info("%s was removed; its sessions go on, and no new ones open", path.name, extra=_about(path))
        self._report(self._seen)
        if due := [path for path, stamp in self._seen.items() if before.get(path) == stamp != self._handled.get(path)]:
            self._load_side_by_side(due)
        if self._catalog.current and not self._catalog.broken:
            self._catalog.has_been_whole = True

    def _load_side_by_side(self, paths: list[Path]) -> None:
        builder = self._catalog.builder
        with builder.holding_background(), ThreadPoolExecutor(_LOADS_AT_ONCE, "qlstm-load") as threads:
            try:
                list(threads.map(self._handle, paths))
            except KeyboardInterrupt:
                builder.stop()  # The exit must not wait for the compiler.
                raise

    def _handle(self, path: Path) -> None:
        self._load(path, self._seen[path])
        with self._reporting:
            self._handled[path] = self._seen[path]
            self._catalog.building -= {path.stem} if path.suffix.lower() == SUFFIX else set()

    def _report_arrivals(self, stop: threading.Event) -> None:
        """A build holds up the polls, and a bundle that arrives meanwhile must not be called unknown."""
        while not stop.wait(POLL_SECONDS):
            with suppress(OSError):  # The next poll logs it.
                self._report(self._scan())

    def _report(self, stamps: dict[Path, Stamp]) -> None:
        """Tells the catalog what waits in the folder. It leaves out source files that have a bundle."""
        bundles = {path.stem: path for path in stamps if path.suffix.lower() == SUFFIX}
        with self._reporting:
            self._catalog.building = frozenset(
                name for name, path in bundles.items() if stamps[path] != self._handled.get(path)
            )
            self._catalog.stray = {path.name: _not_a_bundle(path) for path in stamps if path.stem not in bundles}

    def _watch(self, stop: threading.Event) -> None:
        polls = 0
        while not stop.wait(POLL_SECONDS):
            self.poll()
            polls += 1
            if polls % COLLECT_POLLS == 0 and self._catalog.versions > len(self._catalog.current):
                gc.collect()  # A reference cycle may be all that still holds an old version.
            if self._catalog.unload_unused():
                # A bundle that did not fit the device may do so now.
                failed = self._catalog.broken
                self._handled = {path: () if path.stem in failed else stamp for path, stamp in self._handled.items()}

    def _scan(self) -> dict[Path, Stamp]:
        stamps = {}
        for path in sorted(self._folder.iterdir()):
            if path.suffix.lower() in (SUFFIX, *_SOURCES) and not path.name.startswith("."):
                with suppress(FileNotFoundError):
                    stamps[path] = _stamp(path)
        return stamps

    def _load(self, path: Path, stamp: Stamp) -> None:
        if path.suffix.lower() in _SOURCES:
            return log.warning("%s", _not_a_bundle(path))
        serving = getattr(self._catalog.current.get(path.stem), "version", None)
        try:
            if not path.is_file():
                raise InvalidInput("found no plain file; expected a bundle")
            data = path.read_bytes()
            if _stamp(path) != stamp:
                return  # It is being written again, so a later poll finds another stamp.
            bundle = parse_bundle(path.stem, data)
            if not self._catalog.loaded(bundle.name, bundle.version):
                log.info("Building kernels for %s; the first time can take 10 s or more", path.stem, extra=_about(path))
            if self._save:
                self._save(bundle)
            served = self._catalog.load(bundle)
        except BuildStopped:
            return
        except Exception as error:  # No file may stop the watching.
            self._catalog.note_broken(path.stem, f"{path.name}: {error}")
            kept = f"; version {serving} still serves" if serving else ""
            unforeseen = not isinstance(error, QlstmError | OSError)
            log.error("Not serving %s: %s%s", path.name, error, kept, extra=_about(path), exc_info=unforeseen)
        else:
            if served.version != serving:
                about = _about(path) | {"version": served.version}
                log.info("Serving %s, version %s", served.name, served.version, extra=about)


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _not_a_bundle(path: Path) -> str:
    return f"{path.name} is not a bundle; `qlstm convert` makes one from it"


def _about(path: Path) -> dict[str, str]:
    return {"model": path.stem}
