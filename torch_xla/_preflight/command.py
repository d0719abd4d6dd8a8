"""The command line."""

import argparse
import contextlib
import os
import sys
import traceback
from pathlib import Path

from torch_xla import _plugins
from torch_xla._extension import _C
from torch_xla._job import launch, spmd_mode
from torch_xla._plugins import described
from torch_xla._preflight import compiler, recording, report, script
from torch_xla._settings import choices

_READY, _NOT_READY, _UNKNOWN = range(3)


def _positive(text: str) -> int:
    if not text.strip().isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m torch_xla.preflight",
        description="Says what a training script would do on a GPU, on a machine without one. The "
        "status is 0 if it compiles and fits, 1 if not, and 2 if that could not be found out.",
    )
    add = parser.add_argument
    add(
        "--for",
        dest="card",
        type=lambda x: x.strip().lower(),
        choices=described.CARDS,
        default="h100",
    )
    add(
        "--devices",
        type=_positive,
        help="runs the script as one of so many ranks, or in SPMD mode on so many devices",
    )
    add("--steps", type=_positive, help="by default up to 30, until no new program comes")
    add("--install", action="store_true", help="first installs the GPU's compiler, of about 3 GB")
    add(
        "--compiler",
        type=lambda x: Path(x).expanduser(),
        default=compiler.default_folder(),
        help="its folder",
    )
    add("script", nargs="?", type=lambda x: Path(x).expanduser())
    add("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.script and not args.install:
        parser.error("give a script")
    if args.script and not args.script.is_file():
        parser.error(f"there is no script {args.script}")
    return args


def _record(args: argparse.Namespace, card: described.Card) -> tuple[recording.Recording, bool]:
    """Also returns whether the script ran without an error."""
    _plugins.pretend(platform := described.Pretended(card))
    found = recording.Recording(args.steps or 30, stops_when_settled=not args.steps)
    assert platform.pretence
    job, own_arguments = None, sys.argv[1:]
    if args.devices and spmd_mode.is_on():
        platform.mesh_size = args.devices
    elif args.devices:
        job = launch.as_first_rank(platform.pretence, args.devices)
    try:
        with recording.into(found), job or contextlib.nullcontext():
            script.run(args.script, args.arguments)
            _C.sync()
        _C.wait_until_idle()
    except (Exception, SystemExit) as error:
        if job and isinstance(error, spmd_mode.TooLateError):
            # Pretending the ranks has started the runtime, and only a new process can undo that.
            choices.choose_partitioning()
            os.execv(sys.executable, [sys.executable, "-m", "torch_xla.preflight", *own_arguments])
        traceback.print_exc()
        found.ending = f"the script raised {error!r}, perhaps over a made-up number"
        return found, False
    return found, True


def _compile(gpu: compiler.Compiler, stablehlo: str) -> compiler.Compiled | str:
    try:
        return gpu.compile(stablehlo)
    except compiler.CompileError as error:
        return str(error)


def _judge(found: recording.Recording, card: described.Card, folder: Path) -> int:
    held, is_installed = _C.bytes_held_at_launches(), compiler.is_installed(folder)
    peak, refused = max(held.values(), default=0), 0
    with compiler.for_card(card, folder) as gpu:
        for program in found.programs.values():
            outcome = _compile(gpu, program.stablehlo) if is_installed else None
            program.hlo = outcome.hlo if isinstance(outcome, compiler.Compiled) else ""
            before = held.get(program.stablehlo, 0)
            print(*report.on_program(program, outcome, before), sep="\n", flush=True)
            refused += isinstance(outcome, str)
            if isinstance(outcome, compiler.Compiled):
                peak = max(peak, before + outcome.needed_bytes)
    print(f"\nFor the {card.name}, after {found.ending}:")
    if is_installed:
        print("Compiles:", f"NO, {refused} of the programs do not" if refused else "yes")
    else:
        print(f"Compiles: unknown. Add --install, which puts the GPU's compiler in {folder}.")
    is_exact, fits = is_installed and not refused, peak <= card.usable_bytes
    print(
        f"Peak device memory: {'' if is_exact else 'at least '}{report.size(peak)} of the card's "
        f"{report.size(card.memory_bytes)}; arrays may take {report.size(card.usable_bytes)}"
        + ("" if fits else ". It DOES NOT FIT")
    )
    print(*report.on_steps(found), sep="\n")
    if refused or not fits:
        return _NOT_READY
    return _READY if is_installed else _UNKNOWN


def main() -> int:
    args = _parse()
    if args.install and not compiler.is_installed(args.compiler):
        compiler.install(args.compiler)
    if not args.script:
        return _READY
    card = described.CARDS[args.card]
    found, is_clean = _record(args, card)
    if not found.programs:
        print(f"Nothing ran on the xla device before {found.ending}.", file=sys.stderr)
        return _UNKNOWN
    return _judge(found, card, args.compiler) or (_READY if is_clean else _UNKNOWN)
