"""The `drgrpo` command. It parses and dispatches; heavy imports wait for the command that runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
import yaml

from drgrpo.config import Config
from drgrpo.config.load import as_given, build_config, flatten, from_arguments
from drgrpo.config.printing import explained
from drgrpo.config.schema import RESULTS
from drgrpo.errors import UserError
from drgrpo.records.provenance import VERSION
from drgrpo.records.stored import Stored, read_stored
from drgrpo.report.labels import aligned
from drgrpo.stages.handover import run_snakemake
from drgrpo.stages.logs import in_one_line, logging_to
from drgrpo.stages.runs import COLUMNS, clean, find_run, list_runs
from drgrpo.stages.settings import resolve
from drgrpo.stages.table import STAGES

app = typer.Typer(
    help="Train a small language model with Dr. GRPO, and audit the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as steps=10 update.kl=0.04."),
]
ConfigFiles = Annotated[
    list[Path] | None,
    typer.Option("--configfile", help="A YAML file of settings, which KEY=VALUE overrides."),
]
Upstream = Annotated[
    bool,
    typer.Option("--upstream", help="Run whatever is out of date, up to and including this stage."),
]
Job = Annotated[str | None, typer.Option(hidden=True)]  # from a rule: "due" or "forced"
Given = Annotated[str, typer.Option(hidden=True)]  # with it, the settings that the user chose
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or its folder.")]
RunOrModel = Annotated[
    str, typer.Argument(metavar="RUN_OR_MODEL", help="A run, or a model's folder or hub name.")
]
RunA = Annotated[str, typer.Argument(metavar="RUN_A", help="A run's name, or its folder.")]
RunB = Annotated[str, typer.Argument(metavar="RUN_B", help="Differences are B minus A.")]


def _print_version(asked: bool) -> None:
    if asked:
        print("drgrpo", VERSION)
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _config(settings: list[str] | None, files: list[Path] | None) -> Config:
    return resolve(from_arguments(settings or (), files or ()), whole=bool(files)).config


def _stage_command(stage: str) -> Callable[..., None]:
    def command(
        settings: Settings = None,
        files: ConfigFiles = None,
        upstream: Upstream = False,
        job: Job = None,
        given: Given = "",
    ) -> None:
        from drgrpo.stages.running import run_stage

        if upstream:
            run_snakemake(stage, settings or (), files or ())
        elif job:  # Snakemake has worked the settings out
            config = build_config(dict(flatten(from_arguments(settings or ()))))
            run_stage(config, stage, job == "forced", given.replace(",", " ").split())
        else:
            ours = resolve(from_arguments(settings or (), files or ()), whole=bool(files))
            run_stage(ours.config, stage, given=ours.given)

    return command


@app.command()
def reproduce(settings: Settings = None, files: ConfigFiles = None) -> None:
    """Run every stage that is out of date, from the data to the report."""
    run_snakemake("reproduce", settings or (), files or ())


for _name, _stage in STAGES.items():
    app.command(_name, help=_stage.summary, rich_help_panel="Stages")(_stage_command(_name))


@app.command("time")
def time_systems(
    words: Annotated[list[str], typer.Argument(metavar="SYSTEM[:WORKLOAD]... [KEY=VALUE]...")],
    files: ConfigFiles = None,
) -> None:
    """Time systems of the ladder alone."""
    config = _config([word for word in words if "=" in word], files)
    from drgrpo.bench.stages import time_alone

    with logging_to(config.folder("logs") / "time.log"):
        time_alone(config, [word for word in words if "=" not in word])


@app.command("config")
def show_config(
    settings: Settings = None,
    files: ConfigFiles = None,
    explain: Annotated[bool, typer.Option("--explain", help="Say what each one means.")] = False,
) -> None:
    """Print every setting, as a stage would see it."""
    config = _config(settings, files)
    if explain:
        print("".join(explained(config)), end="")
    else:
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False), end="")


@app.command()
def doctor(settings: Settings = None, files: ConfigFiles = None) -> None:
    """Check that this machine can make a run with these settings."""
    config = _config(settings, files)
    from drgrpo.doctor import examine

    statuses = set()
    for subject, status, text in examine(config):
        print(f"{status:5} {subject:8} {text}", flush=True)
        statuses.add(status)
    raise typer.Exit(int("FAIL" in statuses))


@app.command()
def runs() -> None:
    """List the runs in results/, with their model, steps, state and score."""
    print(*aligned([COLUMNS, *list_runs()]), sep="\n")


@app.command()
def score(
    subject: RunOrModel,
    words: Annotated[list[str], typer.Argument(metavar="FILE... [KEY=VALUE]...")],
    samples: Annotated[
        int | None, typer.Option(min=1, help="Also draw this many, for avg@k and pass@k.")
    ] = None,
    files: ConfigFiles = None,
) -> None:
    """Score the trained and the start model on every problem of each file."""
    from drgrpo.scoring.subject import find_subject

    settings = [word for word in words if "=" in word and not Path(word).exists()]
    if not (sources := [word for word in dict.fromkeys(words) if word not in settings]):
        raise UserError("name a file of problems to score")
    found = find_subject(subject, from_arguments(settings, files or ()), samples)
    from drgrpo.scoring.asking import score_all
    from drgrpo.scoring.scored import table

    with logging_to(found.run_folder / "logs" / "score.log"):
        results = score_all(found, sources)
    print(table(results), *(f"Kept in {each.folder}" for each in results), sep="\n")


@app.command()
def sample(
    subject: RunOrModel,
    question: Annotated[str, typer.Argument(help="It goes into the run's own prompt.")] = "",
    settings: Settings = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="NAME=TEXT", help="Fills {extra.NAME} in the prompt."),
    ] = None,
) -> None:
    """Print the trained model's answer to one question."""
    from drgrpo.scoring.subject import find_subject

    if bare := [column for column in columns or () if "=" not in column]:
        raise UserError(f"--column {bare[0]} has no text: write NAME=TEXT")
    found = find_subject(subject, from_arguments(settings or ()))
    from drgrpo.scoring.asking import sample

    print(sample(found, question, dict(column.split("=", 1) for column in columns or ())))


@app.command()
def compare(
    first: RunA,
    second: RunB,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw both runs against minutes here.")
    ] = None,
) -> None:
    """Show the settings in which two runs differ, and their paired difference on the test split."""
    from drgrpo.stages.compare import compare

    print(*compare(find_run(first), find_run(second), plot), sep="\n")


@app.command("clean")
def clean_run(run: RunName) -> None:
    """Remove the results that reruns have replaced. The run's own stay."""
    print(*[*clean(find_run(run))] or ["Nothing has been replaced"], sep="\n")


@app.command()
def audit(run: RunName) -> None:
    """Check a run's hashes and recompute its headline figures. Needs no GPU."""
    from drgrpo.audit.findings import examine

    folder = find_run(run)
    findings = examine(folder)
    print(*findings.notes, *findings.faults, sep="\n")
    if findings.faults:
        raise UserError(f"{folder} fails its audit")
    print(f"{folder} passes its audit")


@app.command()
def publish(run: RunName, settings: Settings = None) -> None:
    """Upload what W&B lacks of a run, and what wandb.upload=... asks for."""
    from drgrpo.stages.publish import publish

    folder = find_run(run)
    given = as_given(from_arguments(settings or ()))
    if given.keys() - {"wandb.upload"}:
        raise UserError("publish takes no setting but wandb.upload")
    stored = read_stored(folder) or Stored()
    asked = build_config(stored.values | given).wandb.upload
    with logging_to(folder / "logs" / "publish.log"):
        print("Uploaded:", ", ".join(publish(folder, asked)) or "nothing new")


@app.command()
def keep(
    run: RunName,
    to: Annotated[Path | None, typer.Option(help="Where it goes. By default, exports/RUN.")] = None,
    included: Annotated[
        list[str] | None,
        typer.Option("--with", help="An export in there whose figures headline.csv also lists."),
    ] = None,
) -> None:
    """Copy a run's small records to where they can be committed."""
    from drgrpo.audit.export import export

    folder = find_run(run)
    name = folder.relative_to(RESULTS).parts if folder.is_relative_to(RESULTS) else ()
    to = to or Path("exports", "-".join(name) or folder.resolve().name)
    print(*export(folder, to, included or ()), sep="\n")


def main() -> None:
    with in_one_line():
        app()
