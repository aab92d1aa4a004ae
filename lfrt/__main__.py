"""`python -m lfrt`, for a checkout that is not installed."""

from lfrt.cli import main

main()
