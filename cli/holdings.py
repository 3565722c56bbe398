"""The commands that add and delete a registry's records."""

from typing import Annotated

from typer import Argument, Option

from ..study.errors import EpsiloError
from .homes import HomePath, open_registry
from .local import Linkage, MappingPath, Records, open_source, say_unused
from .output import Json, new_app, say, say_json, say_table

app = new_app()


@app.command(epilog="Example: epsilo registry add reports.parquet --home utah --dataset pathology")
def add(
    records: Records,
    home: HomePath,
    dataset: Annotated[str, Option(help="The name by which studies ask for these records.")],
    patient: Annotated[
        str, Option(help="The column that says who a patient is. NAACCR's own serves as this.")
    ] = "patient_id",
    mapping: MappingPath = None,
    linkage: Linkage = None,
    cohort: Annotated[
        str | None, Option(help="The cohort for patients who are new. By default, this year.")
    ] = None,
    json: Json = False,
) -> None:
    """Add records, and keep their mapping. Studies that are already approved do not see them."""
    from ..client.store import add_records

    opened = open_registry(home)
    with open_source(records, mapping, linkage) as source:
        added = add_records(opened, source, dataset=dataset, patient=patient, cohort=cohort)
    if json:
        return say_json(added)
    say(
        f"Added {added.records:,} records of {added.patients:,} patients to {dataset}. "
        f"New patients, in cohort {added.cohort}: {added.new_patients:,}."
    )
    if added.left_out:
        say(f"Patients left out, until `epsilo registry readmit`: {added.left_out:,}.")
    if added.kept_mapping:
        say("They were read with the mapping of the last import; --mapping gives another.")
    say_unused(added.rejected, added.skipped_files)


@app.command(epilog="Example: epsilo registry imports --home utah")
def imports(home: HomePath, json: Json = False) -> None:
    """List the records that have been added, and their columns."""
    from ..client.import_files import count_rows
    from ..client.store import list_imports

    opened = open_registry(home)
    rows = [(own, count_rows(opened, own.number)) for own in list_imports(opened)]
    if json:
        shown = "number", "dataset", "cohort", "columns"
        return say_json(
            [{key: getattr(own, key) for key in shown} | {"records": n} for own, n in rows]
        )
    say_table(
        ["Import", "Data set", "Cohort", "Records", "Columns"],
        (
            [own.number, own.dataset, own.cohort, f"{count:,}", ", ".join(own.columns or ["any"])]
            for own, count in rows
        ),
    )


@app.command(epilog="Example: epsilo registry remove 0012345 --home utah")
def remove(
    home: HomePath,
    patient: Annotated[str | None, Argument(help="The patient's identifier.")] = None,
    number: Annotated[
        int | None, Option("--import", help="In place of a patient, the number of an import.")
    ] = None,
) -> None:
    """Delete a patient's records, or an import's. Running studies lose them too."""
    from ..client.removal import remove_import, remove_patient

    if patient is not None and number is None:
        deleted = remove_patient(open_registry(home), patient)
    elif number is not None and patient is None:
        deleted = remove_import(open_registry(home), number)
    else:
        raise EpsiloError("Give either a patient's identifier, or --import.")
    say(f"Records deleted: {deleted:,}.")


@app.command(epilog="Example: epsilo registry readmit 0012345 --home utah")
def readmit(
    patient: Annotated[str, Argument(help="The patient's identifier.")], home: HomePath
) -> None:
    """Let later imports take the records of a patient who was removed."""
    from ..client.removal import readmit_patient

    if readmit_patient(open_registry(home), patient):
        say("Readmitted. Add this patient's records again.")
    else:
        say("This patient was not being left out.")
