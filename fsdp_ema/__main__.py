"""`python -m fsdp_ema`: the same as the `fsdp-ema` command."""

import sys

from .cli import main

sys.exit(main())
