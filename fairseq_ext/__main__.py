"""`python -m fairseq_ext` is `fairseq-ext`."""

import sys

from fairseq_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
