"""python -m attentile info | demo | bench"""

import argparse
import sys
from collections.abc import Sequence

from attentile._bench import command as bench
from attentile._bench import demo
from attentile._info import facts


def _info(_: argparse.Namespace) -> int:
    for name, value in facts().items():
        print(f"{name}: {value}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m attentile")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, run, summary in (
        ("info", _info, "how the library was built, and whether that suits this machine"),
        ("demo", demo.run, "Llama-3-shaped attention: error and speed beside PyTorch"),
        ("bench", bench.run, "check and time the benchmark suites beside other libraries"),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    bench.add_arguments(commands.choices["bench"])
    options = parser.parse_args(arguments)
    return int(options.run(options))


if __name__ == "__main__":
    sys.exit(main())
