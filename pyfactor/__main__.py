"""The command line: `pyfactor check`, or `python -m pyfactor check`."""

import argparse
import json
import sys

from ._check.report import REQUIREMENTS, as_table, check


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status: 0 if all is well, 1 if a check failed."""
    parser = argparse.ArgumentParser(prog="pyfactor")
    summary = "find the backends on this machine, and check factors and derivatives on each"
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help=summary, description=summary
    )
    command.add_argument(
        "--require",
        action="append",
        default=[],
        choices=REQUIREMENTS,
        help="fail if this backend is absent; 'gpu' is any on a GPU; may be repeated",
    )
    command.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    args = parser.parse_args(argv)

    if sys.stderr.isatty():
        print("Checking, which takes about a minute...", file=sys.stderr)
    report = check(args.require)
    print(json.dumps(report, indent=2) if args.json else as_table(report))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
