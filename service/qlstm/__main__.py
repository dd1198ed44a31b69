import sys

from qlstm.cli import main

if __name__ == "__main__":
    sys.exit(main())
