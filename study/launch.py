"""`python -m study.launch`, which is `python -m study launch`."""

import sys

from study.cli import main

if __name__ == "__main__":
    sys.exit(main(["launch", *sys.argv[1:]]))
