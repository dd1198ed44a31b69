"""`qlstm sessions`: list the sessions that a key owns on a running server, or delete them."""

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
    parser = subparsers.add_parser("sessions", help="list or delete your sessions on a running server")
    parser.add_argument("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add_key_setting(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--delete", nargs="+", action="extend", metavar="ID", help="delete these sessions")
    action.add_argument("--delete-all", action="store_true", help="delete all of them, those in use too")
    action.add_argument("--json", action="store_true", help="list them as JSON, one on each line")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from qlstm.client import Client

    with Client(arguments.url, api_key=client_key(arguments), retries=2) as client:
        if not (arguments.delete or arguments.delete_all):
            sessions = client.sessions()
            for line in map(json.dumps, sessions) if arguments.json else _table(sessions):
                print(line)
            return 0
        deleted = client.delete_sessions(arguments.delete or client.sessions())
    print(f"Deleted {len(deleted)} session{'' if len(deleted) == 1 else 's'}")
    missing = sorted(set(arguments.delete or ()) - set(deleted))
    for session_id in missing:
        print(f"qlstm: there is no session {session_id!r}", file=sys.stderr)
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
