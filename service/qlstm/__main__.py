"""`python -m qlstm`, and the command that the package qlstm-client installs."""

import sys


def main() -> int:
    try:
        from qlstm import cli
    except ModuleNotFoundError as error:
        sys.exit(f"qlstm: {error}")
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
