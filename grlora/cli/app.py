"""Commands and their options."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from grlora.errors import DISK_FULL, DivergedError, InputError, explain, redact

Preset = Annotated[
    str | None, Option(metavar="NAME", help="A named set of settings. The default is quick, or folder with data.path.")
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
Output = Annotated[str | None, Option(metavar="DIR", help="A folder or an s3:// URI. The same one again resumes.")]
Workers = Annotated[int, Option(min=1, max=1024, metavar="N", help="DDP workers for each run.")]
Gpus = Annotated[float | None, Option(metavar="X", help="From 0 to 1. By default, GPUs are used if there are any.")]
Threads = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="CPU threads for each worker.")]
Concurrent = Annotated[int | None, Option(min=1, metavar="N", help="The most runs at a time.")]
Address = Annotated[str | None, Option("--address", metavar="ADDRESS", help="A Ray cluster. RAY_ADDRESS works too.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the runs and estimate their time and disk.")]
Sources = Annotated[list[str], Argument(metavar="STUDY...", help="Study folders, or ids of their MLflow parent runs.")]
Destination = Annotated[str | None, Option(metavar="DIR", help="The default is the study's folder, or else ./report.")]

ModelFolder = Annotated[str, Argument(metavar="MODEL", help="A run's or a study's model folder.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Run the plug-in code that the model holds.")]
Weights = Annotated[str | None, Option(metavar="FILE", help="A local copy of the backbone's weights.")]


def _new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )


app = _new_app("Hyperparameter and scaling studies in continual learning.")


@app.command()
def study(
    name: Annotated[
        str, Argument(metavar="NAME|FILE.yaml|DIR", help="Such as rank_sweep; your own study file; or a stored study.")
    ],
    preset: Preset = None,
    assignments: Assignments = None,
    space: Annotated[
        list[str] | None, Option(metavar="KEY=VALUES", help="Vary a setting: lora.rank=[1,5]. Repeatable.")
    ] = None,
    retune: Annotated[
        list[str] | None, Option(metavar="KEY=VALUES", help="Tune a setting again at every point. Repeatable.")
    ] = None,
    seeds: Annotated[str | None, Option(metavar="A,B", help="The seeds to run, or to tune on.")] = None,
    fresh_seeds: Annotated[str | None, Option(metavar="A,B", help="The seeds that a tuned study reports.")] = None,
    trials: Annotated[int | None, Option(metavar="N", help="The trainings of a search, or of each point.")] = None,
    hours: Annotated[float | None, Option(metavar="H", help="A search's budget, in hours.")] = None,
    output: Output = None,
    workers: Workers = 1,
    gpus_per_worker: Gpus = None,
    threads: Threads = None,
    max_concurrent: Concurrent = None,
    address: Address = None,
    dry_run: DryRun = False,
) -> None:
    """Run a study under Ray Tune, and write its tables and report."""
    from grlora.config.files import parse_assignments, parse_axes

    settings, varied = parse_assignments(assignments or []), parse_axes(space or [])
    options: dict[str, Any] = {
        "preset": preset,
        "trials": trials,
        "hours": hours,
        "retune": retune and parse_axes(retune),
    }
    for key, text in (("seeds", seeds), ("fresh_seeds", fresh_seeds)):
        options[key] = text and text.strip("[]").replace(",", " ").split()
    from grlora.cli import running

    placement = running.Placement(workers, gpus_per_worker, max_concurrent, address, threads)
    running.study(
        name, {k: v for k, v in options.items() if v is not None}, settings, varied, output, placement, dry_run
    )


@app.command()
def train(
    file: Annotated[
        Path | None, Argument(metavar="[FILE.yaml]", help="Settings to start from, such as a study's best.yaml.")
    ] = None,
    preset: Preset = None,
    assignments: Assignments = None,
    output: Output = None,
    workers: Workers = 1,
    gpus_per_worker: Gpus = None,
    threads: Threads = None,
    max_concurrent: Annotated[int | None, Option(min=1, hidden=True)] = None,
    address: Address = None,
    dry_run: DryRun = False,
) -> None:
    """Train one run. It starts Ray only for --workers or --address."""
    from grlora.config.files import parse_assignments, read_settings

    stored_preset, settings = read_settings(file) if file else (None, {})
    settings |= parse_assignments(assignments or [])
    from grlora.cli import running

    running.train(
        preset or stored_preset,
        settings,
        output,
        running.Placement(workers, gpus_per_worker, 1, address, threads),
        dry_run,
    )


@app.command()
def status(folder: Annotated[str, Argument(metavar="DIR", help="A study's folder or URI.")]) -> None:
    """Show what a study has finished, is running and has failed, with the time left and each log."""
    from grlora.cli.status import show_status

    show_status(folder)


@app.command()
def report(
    sources: Sources,
    output: Destination = None,
    reference: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE|NAME", help="What to compare with: a value, a variant, or best. Repeatable."),
    ] = None,
    row: Annotated[int | None, Option(metavar="N", help="Look inside this row, in place of the best setting.")] = None,
    images: Annotated[bool, Option("--images", help="Show the pictures of the most confident mistakes.")] = False,
) -> None:
    """Write every table and figure, and report.html, for one study or several."""
    from grlora.cli.reporting import show_report

    show_report(sources, output, reference or [], row, images)


@app.command()
def learn(
    model: ModelFolder,
    data: Annotated[str, Option(metavar="FOLDER", help="The new classes' images, in any layout of data.path.")],
    output: Annotated[str, Option(metavar="NEW", help="A folder for the larger model. MODEL stays as it is.")],
    assignments: Assignments = None,
    weights: Weights = None,
    threads: Threads = None,
    trust_code: TrustCode = False,
) -> None:
    """Add classes to a saved model, without its old images."""
    from grlora.config.files import parse_assignments

    changes = parse_assignments(assignments or []) | {"data.path": data}
    from grlora.cli.learning import learn_classes

    learn_classes(model, changes | ({"model.weights": weights} if weights else {}), output, threads, trust_code)


@app.command()
def predict(
    model: ModelFolder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    task: Annotated[int | None, Option(metavar="N", help="The images' task, for a small net.")] = None,
    weights: Weights = None,
    assignments: Assignments = None,
    threads: Threads = None,
    trust_code: TrustCode = False,
) -> None:
    """Print path, label and confidence as CSV."""
    from grlora.config.files import parse_assignments

    changes = parse_assignments(assignments or [])
    from grlora.cli.predicting import print_predictions

    print_predictions(model, paths, task, weights, changes, threads, trust_code)


@app.command()
def data(
    path: Annotated[str, Argument(metavar="PATH", help="A folder, a label file or a Parquet file; or an s3:// URI.")],
    assignments: Assignments = None,
) -> None:
    """Show how a data set is read: its splits, its classes, and every file that is left out."""
    from grlora.cli.inspecting import show_data
    from grlora.config.files import parse_assignments

    show_data(path, parse_assignments(assignments or []))


@app.command()
def settings() -> None:
    """List every setting, as Markdown."""
    from grlora.plan.catalogue import settings_table

    print(settings_table())


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve a lean MLflow UI on loopback."""
    from grlora.tracking import latest_view, serve_ui, tracking_uri

    if tracking_uri().startswith(("http://", "https://")):
        raise InputError(f"MLFLOW_TRACKING_URI is a server, which has its own UI: {tracking_uri()}")
    print(f"MLflow is starting at http://127.0.0.1:{port}. Stop it with Ctrl-C.", flush=True)
    if page := latest_view():
        print(f"The latest study: http://127.0.0.1:{port}{page}", flush=True)
    serve_ui(port)


def _run(command: typer.Typer, arguments: list[str] | None = None) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Not every locale has ± and Δ.
    try:
        command(arguments)
    except InputError as error:
        print(f"Error: {redact(str(error))}", file=sys.stderr)
        sys.exit(2)
    except (DivergedError, OSError) as error:
        is_full = isinstance(error, OSError) and error.errno in DISK_FULL
        advice = ". Make room, and the same command continues from here." if is_full else ""
        print(f"Error: {explain(error)}{advice}", file=sys.stderr)
        sys.exit(1)


def main() -> None:
    _run(app)


def run_script(name: str) -> None:
    """The body of a script in studies/."""
    command = _new_app()
    command.command()(study)
    _run(command, [name, *sys.argv[1:]])


def run_analysis(write: Callable[..., Any], help: str | None) -> None:
    """The body of a script in analysis/. `write` takes the studies and the output folder."""
    command = _new_app()

    @command.command(help=help)
    def analyse(sources: Sources, output: Destination = None) -> None:
        from grlora.cli.reporting import show_analysis

        show_analysis(write, sources, output)

    _run(command)
