"""The `insitu` command. This module only reads the command line, so that `--help` is quick."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from insitu.errors import Error

INTERRUPTED = 130

_FILE = "HLO or StableHLO, or a Python script followed by its own arguments"
_FILE_OR_FUNCTION = (
    "HLO or StableHLO, or script.py:NAME for a function that takes the inputs, or that takes"
    " nothing and returns (function, arguments)"
)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        is_script = (
            options.command == "run" and options.file.suffix == ".py" and options.ranks is None
        )
        home = "scripts" if is_script else "commands"  # A script may never need the compiler.
        status: int = getattr(import_module(f"insitu.cli.{home}"), options.command)(options)
        sys.stdout.flush()
        return status
    except Error as error:
        print(f"insitu: {error}", file=sys.stderr)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return INTERRUPTED
    return 1


def _parse(argv: list[str]) -> argparse.Namespace:
    """What follows a script belongs to the script, but for `explain`'s `--html`."""
    end = next((n + 1 for n, word in enumerate(argv) if word.endswith(".py")), len(argv))
    own, rest = argv[:end], argv[end:]
    if own[:1] == ["explain"] and rest[:1] == ["--html"]:
        own, rest = own + rest[:2], rest[2:]
    options = _parser().parse_args(own)
    options.script_arguments, options.words = rest, argv
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "insitu",
        description="Compile and run XLA's HLO, or a JAX script, with arrays kept in place.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, file: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("file", type=Path, metavar="FILE", help=file)
        return command

    run = add("run", "compile a program and run it", _FILE)
    explain = add("explain", "report a program's copies and scratch memory", _FILE)
    bench = add("bench", "check and time a program beside XLA", _FILE_OR_FUNCTION)
    export = add("export", "write a program as an object file and a C header", _FILE_OR_FUNCTION)
    for command in (run, explain, bench):
        command.add_argument("--backend", default="cpu", help="cpu (the default) or cuda")
    for command, absent in ((run, ""), (bench, "; random by default"), (export, ", for shapes")):
        command.add_argument(
            "--input",
            type=Path,
            nargs="+",
            action="extend",
            default=[],
            metavar="NPY",
            help=f"the arguments in order, as .npy or .npz files{absent}",
        )
    run.add_argument("--output", type=Path, metavar="NPZ", help="save the results, not print them")
    run.add_argument("-n", dest="ranks", type=int, metavar="RANKS", help="run on MPI ranks")
    run.add_argument("--profile", action="store_true", help="print where the time goes")
    run.add_argument("--trace", type=Path, metavar="JSON", help="write a trace for Perfetto")
    explain.add_argument(
        "--html", type=Path, metavar="PAGE", help="also write the report as a page"
    )
    for command in (run, explain):
        command.add_argument("--stages", action="store_true", help="print the HLO after each pass")
        command.add_argument(
            "--collective-matmul",
            choices=["auto", "on", "off"],
            default="auto",
            help="whether to overlap a collective with the product next to it, in windows",
        )
    for command in (run, explain, export):
        command.add_argument(
            "--rounding",
            choices=["default", "strict"],
            default="default",
            help="strict contracts and reassociates nothing that the program orders",
        )
    _add_export_options(export)
    return parser


def _add_export_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--name", help="of the C function and its files; by default the file's or the function's")
    add("--output", type=Path, default=Path(), metavar="FOLDER", help="for NAME.o and NAME.h")
    add("--target", metavar="TRIPLE", help="such as aarch64-linux-gnu; this machine by default")
    add("--cpu", metavar="NAME", help="such as x86-64-v3; with --target alone, any of its kind")
    add("--threads", type=int, default=1, metavar="N", help="above 1, include a pool of threads")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"insitu {version('insitu')}")
        parser.exit()
