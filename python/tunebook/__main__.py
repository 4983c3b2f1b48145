"""``python -m tunebook`` is the ``tunebook`` command."""

from tunebook._cli import main

main(prog_name="tunebook")
