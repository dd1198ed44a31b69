"""`qlstm sessions`: list the sessions that a key owns on a running server, or delete or move them."""

from __future__ import annotations

import argparse
import json
import sys
from datetime import UTC, datetime
from typing import Any

from qlstm.cli.options import add_setting
from qlstm.errors import InvalidInput

_COLUMNS = ("ID", "MODEL", "VERSION", "STEP", "EXPIRES")


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("sessions", help="list, delete or move your sessions on a running server")
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add_key_setting(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--delete", nargs="+", action="extend", metavar="ID", help="delete these sessions")
    action.add_argument("--delete-all", action="store_true", help="delete all of them, those in use too")
    action.add_argument("--move", metavar="MODEL", help="move all sessions of this model to another version")
    action.add_argument("--json", action="store_true", help="list them as JSON, one on each line")
    parser.add_argument("--to", metavar="VERSION", help="where --move takes them (default: the current version)")
    parser.add_argument("--only", nargs="+", action="extend", metavar="ID", help="move only these sessions")
    parser.add_argument(
        "--real-values", action="store_true", help="--move: no client sends codes, so scales may differ"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from qlstm.client import Client

    if arguments.move is None and (arguments.to is not None or arguments.only):
        raise InvalidInput("--to or --only was given without --move; expected --move MODEL too")
    with Client(arguments.url, api_key=client_key(arguments), retries=2) as client:
        if arguments.move is not None:
            reply = client.move_sessions(
                arguments.move, version=arguments.to, ids=arguments.only, real_values=arguments.real_values
            )
            print(f"Moved {_counted(reply['moved'])} to version {reply['version']}")
            return _report_missing(reply["missing"], f" of model {arguments.move!r}")
        if not (arguments.delete or arguments.delete_all):
            sessions = client.sessions()
            for line in map(json.dumps, sessions) if arguments.json else _table(sessions):
                print(line)
            return 0
        deleted = client.delete_sessions(arguments.delete or client.sessions())
    print(f"Deleted {_counted(len(deleted))}")
    return _report_missing(sorted(set(arguments.delete or ()) - set(deleted)))


def _counted(sessions: int) -> str:
    return f"{sessions} session{'' if sessions == 1 else 's'}"


def _report_missing(missing: list[str], of_model: str = "") -> int:
    for session_id in missing:
        print(f"qlstm: there is no session {session_id!r}{of_model}", file=sys.stderr)
    return 1 if missing else 0


def add_key_setting(parser: argparse.ArgumentParser) -> None:
    add_setting(parser, "--api-key", "your key; prefer the variable, which other users cannot list", metavar="KEY")


def client_key(arguments: argparse.Namespace) -> str | None:
    """Takes OWNER:KEY too, since the server reads the same variable."""
    given: str = arguments.api_key or ""
    if "," in given:
        raise InvalidInput("several API keys were given; expected the one whose sessions you mean")
    return given.rpartition(":")[2] or None


def _table(sessions: list[dict[str, Any]]) -> list[str]:
    rows = [_COLUMNS, *map(_row, sessions)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(session: dict[str, Any]) -> tuple[str, ...]:
    if session["damaged"]:
        return session["id"], "(damaged)", "-", "-", "-"
    expires = datetime.fromtimestamp(session["expires_at"], UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return session["id"], session["model"], session["version"], str(session["step"]), expires
