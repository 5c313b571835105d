"""`python -m boxwood`."""

from boxwood.cli import main

main()
