"""`python -m tpose`."""

from tpose.cli import main

main()
