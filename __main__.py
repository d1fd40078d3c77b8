"""`python -m weightcast`."""

import sys

from .cli import main

sys.exit(main())
