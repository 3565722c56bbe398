"""The commands that use a model, and those that put one into service at a registry."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .homes import By, HomePath, Verify, open_registry
from .local import Linkage, MappingPath, Overwrite, Records, open_source
from .output import Device, Json, new_app, say, say_json, say_table
from .quality import GatesPath, ModelName, OwnHome, find_folder, open_model, say_verdict

app, registry = new_app(), new_app()


@app.command(epilog="Example: epsilo predict model/ new-reports.csv --out coded.csv")
def predict(
    model: ModelName,
    records: Records,
    out: Annotated[Path, Option(help="The .csv, .parquet, .xlsx or NAACCR .xml file to write.")],
    explain: Annotated[
        Path | None, Option(help="Also write an .html page with the words behind each code.")
    ] = None,
    explain_first: Annotated[
        int, Option(min=1, max=10_000, help="How many records that page shows.")
    ] = 100,
    mapping: MappingPath = None,
    replace_codes: Annotated[
        bool, Option("--replace-codes", help="In XML, also change items that have a value.")
    ] = False,
    only_auto: Annotated[
        bool, Option("--only-auto", help="In XML, leave out the codes that need review.")
    ] = False,
    overwrite: Overwrite = False,
    home: OwnHome = None,
    device: Device = "auto",
) -> None:
    """Code each report, and say which codes need review."""
    from ..records.drafts import require_unused

    for path in () if overwrite else filter(None, (out, explain)):
        require_unused(path, "Give --overwrite")
    from ..evaluation.prediction import Predictor

    predictor = Predictor(open_model(model, home, device))
    with open_source(records, mapping) as source:
        coded = predictor.predict_file(
            source,
            out,
            explain=explain,
            explained=explain_first,
            replace=replace_codes,
            only_auto=only_auto,
        )
    if predictor.model.study.family != "class":
        return say(f"Wrote the predictions for {coded.records:,} records to {out}.")
    say(f"Wrote the codes of {coded.records:,} records to {out}.\n")
    say_table(
        ["Task", "Coded automatically", "To review"],
        ([task, f"{n:,}", f"{coded.records - n:,}"] for task, n in coded.by_task.items()),
    )
    say(f"\nRecords with a code to review: {coded.records - coded.automatic:,}.")


@app.command(epilog="Example: epsilo adapt model/ our-reports.csv --out our-model/")
def adapt(
    model: ModelName,
    records: Records,
    out: Annotated[Path, Option(help="A new folder for the adapted model.")],
    mapping: MappingPath = None,
    linkage: Linkage = None,
    home: OwnHome = None,
    device: Device = "auto",
) -> None:
    """Fit a shared model to your own labelled records. It costs no budget, and must stay here."""
    from ..client import adaptation
    from ..records.drafts import require_unused

    require_unused(out)
    with open_source(records, mapping, linkage) as source:
        adapted = adaptation.adapt(open_model(model, home, device), source, device=device)
    adapted.save(out)
    say(f"Wrote {out}. It carries no guarantee, so protect it as you would the records.")
    if adapted.study.family == "class":
        say("It codes nothing automatically until you run `epsilo recalibrate` on other records.")


@registry.command(epilog="Example: epsilo registry models --home utah")
def models(home: HomePath, json: Json = False) -> None:
    """List the models that were delivered or promoted."""
    from ..client import shelf

    opened = open_registry(home)
    current = shelf.in_service(opened)
    rows: list[dict] = [
        vars(own) | {"in_service": own.sha256 == current} for own in shelf.list_models(opened)
    ]
    if json:
        return say_json(rows)
    say_table(
        ["Study", "Hash", "Kind", "In service", "Folder"],
        (
            [r["name"], r["sha256"][:12], r["kind"], "yes" if r["in_service"] else "", r["folder"]]
            for r in rows
        ),
    )


@registry.command(epilog="Example: epsilo registry promote tcga-coding --home utah")
def promote(
    model: ModelName,
    home: HomePath,
    records: Annotated[
        list[Path] | None, Argument(help="To judge it on. By default, the held-back patients.")
    ] = None,
    gates: GatesPath = None,
    force: Annotated[bool, Option("--force", help="Do not judge it. The log says so.")] = False,
    mapping: MappingPath = None,
    linkage: Linkage = None,
    by: By = None,
    device: Device = "auto",
) -> None:
    """Put a model into service. It must pass its gates, and be no worse than the one there."""
    opened, folder = open_registry(home), find_folder(model, home)
    from ..client import oversight
    from ..evaluation.verdicts import load_gates

    thresholds = None if gates is None else load_gates(gates)
    with open_source(records, mapping, linkage) as source:
        verdict = oversight.promote(
            opened, folder, thresholds, source, force=force, device=device, by=by
        )
    if verdict is not None:
        say_verdict(verdict)
        if not verdict.passed:
            raise typer.Exit(1)
    say(f"{model} is in service. `epsilo predict current` uses it.")


@registry.command(epilog="Example: epsilo registry rollback --home utah")
def rollback(home: HomePath, by: By = None) -> None:
    """Put back the model that was in service before this one."""
    from ..client.shelf import roll_back

    earlier = roll_back(open_registry(home), by=by)
    say(
        f"{earlier.name} ({earlier.sha256[:12]}) is in service."
        if earlier
        else "None is in service."
    )


@registry.command(epilog="Example: epsilo registry verdicts --home utah")
def verdicts(home: HomePath, verify: Verify = False, json: Json = False) -> None:
    """Verify and show the log of verdicts and promotions. It is never sent."""
    from ..client.quality_log import open_quality_log

    entries = open_quality_log(open_registry(home)).verify()
    if json:
        return say_json({"verified": True, "entries": [] if verify else entries})
    outcomes = {"True": "passed", "False": "failed"}
    if not verify:
        say_table(
            ["Entry", "Time", "Event", "Model", "Outcome", "By"],
            (
                [
                    *(entry.sequence, entry.time, entry.event, str(entry.details["model"])[:12]),
                    *(outcomes.get(str(entry.details.get("passed")), ""), entry.details["by"]),
                ]
                for entry in entries
            ),
        )
    say(f"The log is intact: {len(entries):,} signed entries.")
