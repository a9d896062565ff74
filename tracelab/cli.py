"""The `tracelab` command."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import tracelab
from tracelab.config import KEEP_LEVELS, parse_kinds, settings
from tracelab.scripts.guard import run_guarded
from tracelab.scripts.printing import print_safely


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tracelab", description="A PyTorch debugger.")
    parser.add_argument("--version", action="version", version=tracelab.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    show = commands.add_parser("show", help="print a trace file's module tree and findings")
    show.add_argument("file")
    show.set_defaults(run=_show)

    html = commands.add_parser("html", help="write a trace file as one HTML page")
    html.add_argument("file")
    html.add_argument("-o", "--output", help="the page (default: FILE with the suffix .html)")
    html.set_defaults(run=_html)

    diff = commands.add_parser("diff", help="compare two trace files; exit with 1 if they differ")
    diff.add_argument("a")
    diff.add_argument("b")
    diff.add_argument("--rtol", type=float, help="relative tolerance (default: by dtype)")
    diff.add_argument("--atol", type=float, help="absolute tolerance (default: by dtype)")
    diff.add_argument(
        "--match",
        choices=["structure", "values"],
        default="structure",
        help="pair ops by module path (the default), or by their numbers",
    )
    diff.set_defaults(run=_diff)

    run = commands.add_parser(
        "run",
        help="run a script, and trace its first forward and backward pass",
        epilog="Other arguments go to the script. Put them after -- if they look like these.",
        allow_abbrev=False,
    )
    run.add_argument("script")
    run.add_argument(
        "-o", "--output", help="the trace file (default: SCRIPT with the suffix .tracelab)"
    )
    run.add_argument("--keep", choices=KEEP_LEVELS, default="auto")
    run.set_defaults(run=_run)

    check = commands.add_parser(
        "check",
        help="run a training script's first steps, and say what is wrong with them",
        epilog="The files that the script changes are put back. Arguments after -- go to the "
        "script. The exit code is 0 if nothing is found, "
        "1 for errors or warnings, and 2 for bad use.",
        allow_abbrev=False,
    )
    check.add_argument("script")
    check.add_argument("--steps", type=_positive, default=3, help="steps to record (default: 3)")
    check.add_argument(
        "--ignore",
        action="extend",
        type=lambda kinds: kinds.split(","),
        default=[],
        metavar="KINDS",
        help="kinds of finding to leave out, with commas between them",
    )
    check.set_defaults(run=_check)

    tutorials = commands.add_parser("tutorials", help="copy the course into a folder")
    tutorials.add_argument("dir")
    tutorials.set_defaults(run=_tutorials)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number, 1 or more, not {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if words[:1] in (["run"], ["check"]) and "--" in words else len(words)
    parser = _parser()
    options, unknown = parser.parse_known_args(words[:end])
    options.arguments = unknown + words[end + 1 :]
    if "script" in options:
        if not Path(options.script).is_file():
            parser.error(f"there is no script {options.script}")
        if unknown and options.run is _check:
            parser.error(
                f"unrecognized arguments: {' '.join(unknown)}. Put the script's own after --"
            )
        return int(options.run(options))  # The script's own errors keep their tracebacks.
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(options.run(options))
    except (OSError, ValueError) as error:
        print(f"tracelab: {error}", file=sys.stderr)
        return 2


def _load_trace(path: str) -> tracelab.Trace:
    loaded = tracelab.load(path)
    if not isinstance(loaded, tracelab.Trace):
        raise ValueError(
            f"{path} holds a training history, not one trace. Open it with tracelab.load."
        )
    return loaded


def _show(options: argparse.Namespace) -> int:
    print_safely(tracelab.load(options.file))
    return 0


def _html(options: argparse.Namespace) -> int:
    target = Path(options.output or Path(options.file).with_suffix(".html"))
    if target.resolve() == Path(options.file).resolve():
        raise ValueError(f"The page would overwrite {options.file}. Name another with -o.")
    print_safely(_load_trace(options.file).to_html(target))
    return 0


def _diff(options: argparse.Namespace) -> int:
    first, second = _load_trace(options.a), _load_trace(options.b)
    diff = first.diff(second, rtol=options.rtol, atol=options.atol, match=options.match)
    print_safely(diff)
    return int(diff.first is not None)


def _run(options: argparse.Namespace) -> int:
    # These import torch, which the process that waits for a check does without.
    from tracelab.scripts.as_main import Script
    from tracelab.scripts.first_pass import trace_script

    script = Path(options.script)
    output = Path(options.output or script.with_suffix(".tracelab")).absolute()
    if not output.parent.is_dir() or output.resolve() == script.resolve():
        print(f"tracelab: cannot write the trace to {output}.", file=sys.stderr)
        return 2
    return trace_script(Script(options.script, options.arguments), output, options.keep)


def _check(options: argparse.Namespace) -> int:
    try:
        ignore = parse_kinds(options.ignore)
    except ValueError as error:
        print(f"tracelab: {error}", file=sys.stderr)
        return 2
    return run_guarded(
        "tracelab.scripts.check",
        options.script,
        arguments=options.arguments,
        steps=options.steps,
        options=asdict(settings) | {"ignore": sorted(settings.ignore | ignore)},
    )


def _tutorials(options: argparse.Namespace) -> int:
    installed, checkout = (folder / "notebooks" for folder in Path(__file__).parents[:2])
    course = installed if installed.is_dir() else checkout
    target = Path(options.dir)
    target.mkdir(parents=True, exist_ok=True)
    for lesson in sorted(course.glob("*.ipynb")):
        try:
            with lesson.open("rb") as original, (target / lesson.name).open("xb") as copy:
                shutil.copyfileobj(original, copy)
            print_safely(f"wrote {target / lesson.name}")
        except FileExistsError:
            print_safely(f"kept  {target / lesson.name}, which is there already")
    return 0
