"""The `lfrt` command."""

from lfrt.commands import batch, bench, demo, doctor, evaluate, inspect, report, run, train, verify
from lfrt.core import terminal
from lfrt.export.build_engine import build_engine

app = terminal.new_app(no_args_is_help=True, help="Fast, checked engines for light-field networks.")
app.command("run")(run.run)
app.command("batch")(batch.batch)
app.command("eval")(evaluate.evaluate)
app.command("report")(report.report)
app.command("build")(build_engine)
app.command("verify")(verify.verify)
app.command("bench")(bench.bench)
app.command("inspect")(inspect.inspect)
app.command("train")(train.train)
app.command("demo")(demo.demo)
app.command("doctor")(doctor.doctor)


def main() -> None:
    terminal.run(app, "lfrt")
