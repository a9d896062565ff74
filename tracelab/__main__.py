"""`python -m tracelab`, which torchrun can start with its -m option."""

import sys

from tracelab.cli import main

sys.exit(main())
