"""`python -m qfleet`, which is the same program as `qfleet`."""

from qfleet.cli import main

main()
