"""Every command, by its name."""

from collections.abc import Callable

from lfrt.commands import (
    align,
    batch,
    bench,
    build,
    demo,
    doctor,
    evaluate,
    inspect,
    profile,
    report,
    run,
    train,
    verify,
)
from lfrt.commands.options import with_groups
from lfrt.commands.parsing import Command
from lfrt.core import terminal

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "batch": batch.batch,
    "align": align.align,
    "eval": evaluate.evaluate,
    "report": report.report,
    "build": build.build,
    "verify": verify.verify,
    "bench": bench.bench,
    "profile": profile.profile,
    "inspect": inspect.inspect,
    "train": train.train,
    "demo": demo.demo,
    "doctor": doctor.doctor,
}


def main() -> None:
    app = terminal.new_app(
        no_args_is_help=True, help="Fast, checked engines for light-field networks."
    )
    for name, command in COMMANDS.items():
        app.command(name, cls=Command)(with_groups(command))
    terminal.run(app, "lfrt")
