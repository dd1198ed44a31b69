"""`qlstm store`: back up the SQLite file of sessions, even while its server runs, or restore it while none does."""

from __future__ import annotations

import argparse
from pathlib import Path

from qlstm.cli.options import add_setting, default_folder
from qlstm.errors import InvalidInput


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("store", help="back up or restore a server's sessions")
    parser.add_argument("action", choices=("backup", "restore"), help="write a new FILE, or put FILE's sessions back")
    parser.add_argument("file", type=Path, metavar="FILE", help="the backup")
    folder = "without --state: the model folder whose store is meant (QLSTM_DIR; default: models)"
    parser.add_argument("dir", type=Path, nargs="?", default=default_folder(), metavar="DIR", help=folder)
    add_setting(parser, "--state", "the store's file, if the server is given one", metavar="STORE")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from qlstm.sessions.store import is_url, sqlite_backup
    from qlstm.sessions.store.default_file import default_file

    if is_url(arguments.state):
        raise InvalidInput(
            "this command is for an SQLite file; back up Redis with `redis-cli --rdb FILE`, and restore it as "
            "docs/durability.md says under 'Backing up Redis'"
        )

    def find_store(*, assign: bool) -> Path:
        return Path(arguments.state).expanduser() if arguments.state else default_file(arguments.dir, assign=assign)

    store, file = find_store(assign=False), arguments.file
    if arguments.action == "backup":
        if not (arguments.state or store.exists()):
            raise InvalidInput(f"the model folder {arguments.dir} has no store; give the server's DIR or --state")
        print(f"Backed up {sqlite_backup.back_up(store, file)} from {store} to {file}")
        return
    with sqlite_backup.open_backup(file) as backup:
        store = find_store(assign=True)
        kept = sqlite_backup.restore(backup, store)
    print(f"Restored {backup.summary} from {file} to {store}")
    if kept is not None:
        print(f"The store that this replaced is now {kept}; delete it when you no longer need it")
