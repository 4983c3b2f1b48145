"""``python -m tunebook.compat.auto_scheduler --mode distill -i IN -o OUT``."""

import argparse
import logging
import sys
import warnings

from tunebook._errors import TunebookError
from tunebook.compat.auto_scheduler import distill_record_file


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tunebook.compat.auto_scheduler",
        description="Keep the best Ansor record of each workload and target key.",
    )
    parser.add_argument("--mode", choices=["distill"], default="distill")
    parser.add_argument("-i", "--i", "--input", dest="input", required=True, help="the log to read")
    parser.add_argument("-o", "--o", "--output", dest="output", help="default: INPUT.best.json")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("auto_scheduler").setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    try:
        distill_record_file(options.input, options.output or f"{options.input}.best.json")
    except (TunebookError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    _main()
