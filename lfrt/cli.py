"""The `lfrt` command."""

import signal
import sys


def main() -> None:
    """Ctrl-C ends it quietly at any moment, so even the imports happen in here."""
    try:
        from lfrt.commands import table

        table.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
