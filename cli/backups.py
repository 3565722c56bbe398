"""The commands that back up and restore both kinds of home."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..study.errors import EpsiloError
from .homes import By, HomePath
from .output import new_app, say

if TYPE_CHECKING:
    from ..protocol.home import Home

registry_app, coordinator_app = new_app(), new_app()

_ACCOUNTS = "The console has no accounts until you set their passwords again."

Out = Annotated[Path, Option(help="The new file to write, outside the home.")]
Lost = Annotated[
    bool, Option("--witness-lost", help="State that the former witness is destroyed for good.")
]
Backup = Annotated[
    Path | None,
    Argument(help="A backup. Leave it out if the home was copied back by other means."),
]


def _back_up(home: Home, out: Path, by: str | None) -> None:
    from ..protocol.archive import back_up

    manifest = back_up(home, out, by=by)
    say(f"Wrote {out}, with {len(manifest.files):,} files. Protect it as you do the home.")


@registry_app.command("backup", epilog="Example: epsilo registry backup --home utah --out utah.zip")
def back_up_registry(home: HomePath, out: Out, by: By = None) -> None:
    """Write the keys, ledger and records to one file. The registry may be running."""
    from ..client import witness
    from ..client.home import RegistryHome

    _back_up(opened := RegistryHome(home), out, by)
    if witness.location(opened) is None:
        say("A restore will ask what was spent since. `epsilo registry witness` would record it.")


@registry_app.command(
    "witness", epilog="Example: epsilo registry witness /mnt/safe/utah.witness --home utah"
)
def appoint_witness(
    home: HomePath,
    file: Annotated[Path | None, Argument(help="On storage that outlives the home's.")] = None,
    off: Annotated[bool, Option("--off", help="Keep no witness.")] = False,
    lost: Lost = False,
    by: By = None,
) -> None:
    """Move the witness. By that file, a restore forgets no charge and no removal."""
    from ..client import witness
    from ..client.home import RegistryHome

    if off == (file is not None):
        raise EpsiloError("Give either a file for the witness, or --off.")
    witness.appoint(RegistryHome(home), file, witness_lost=lost, by=by)
    say(f"The witness is {file or 'off'}. Make a new backup now.")


@registry_app.command("restore", epilog="Example: epsilo registry restore utah.zip --home utah")
def restore_registry(
    home: HomePath,
    backup: Backup = None,
    witness: Annotated[Path | None, Option(help="The witness, if it has moved.")] = None,
    spent: Annotated[
        list[float] | None,
        Option(help="With no witness: the charge of a study begun since, or 0. Repeatable."),
    ] = None,
    lost: Lost = False,
    by: By = None,
) -> None:
    """Restore a home into a new folder. What was spent after the backup is charged."""
    from ..client.restoring import restore
    from ..study.guarantee import format_epsilon

    done = restore(backup, home, witness_at=witness, spent=spent or (), witness_lost=lost, by=by)
    say(f"Restored {done.home['name']}, whose fingerprint is")
    say(done.home.identity.member.fingerprint)
    source = f"the witness {done.witness}" if done.witness else "your word; there is no witness"
    say(f"Spent since, and charged to every cohort: {format_epsilon(done.forgotten)}, by {source}.")
    if done.withdrawn:
        say(f"Withdrawn from: {', '.join(done.withdrawn)}.")
    say("Automatic approval is off. Repeat any later import.")
    if not done.witness:
        say("Repeat any later removal, pin or change of policy, and run `epsilo registry witness`.")
    say(_ACCOUNTS)


@coordinator_app.command(
    "backup", epilog="Example: epsilo coordinator backup --home hub --out hub.zip"
)
def back_up_coordinator(home: HomePath, out: Out, by: By = None) -> None:
    """Write the authority, members, studies and models to one file. It may be serving."""
    from ..server.home import CoordinatorHome

    _back_up(CoordinatorHome(home), out, by)


@coordinator_app.command("restore", epilog="Example: epsilo coordinator restore hub.zip --home hub")
def restore_coordinator(
    home: HomePath,
    backup: Backup = None,
    keep_certificates: Annotated[
        bool, Option("--keep-certificates", help="Only if nobody has been revoked since.")
    ] = False,
    by: By = None,
) -> None:
    """Restore a home into a new folder. By default, every registry must then join again."""
    from ..server.members import enrolled
    from ..server.restoring import restore

    restored = restore(backup, home, keep_certificates=keep_certificates, by=by)
    names = ", ".join(member.name for member in enrolled(restored).values())
    say(f"Restored the coordinator of {restored['address']}. Its members: {names or 'none'}.")
    who = "any that has joined or renewed since" if keep_certificates else "all the others"
    say(f"Revoke any that no longer belongs. Invite {who}; joining again keeps a ledger.")
    say(_ACCOUNTS)
