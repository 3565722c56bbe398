"""A restored coordinator lets nobody back in, and takes no registry's budget back."""

import pytest

from epsilo.client import enrolment
from epsilo.protocol.archive import back_up
from epsilo.protocol.certificates import Credentials, Denied, load_certificate
from epsilo.server import members
from epsilo.server.restoring import restore
from epsilo.server.studies import wait
from epsilo.server.submission import submit

from builders import make_study
from federations import Consortium, LinkedConsortium, events


def test_certificates_are_void_unless_kept_and_invitations_always(tmp_path):
    with LinkedConsortium(tmp_path, "a") as consortium:
        consortium.serve()
        certificate = enrolment.read_credentials(consortium.join("a")).certificate
        invitation = Credentials.read(consortium.invite("b")).certificate
        back_up(consortium.hub, backup := tmp_path / "hub.zip")
    certificate, invitation = map(load_certificate, (certificate, invitation))
    kept = members.Doorkeeper(restore(backup, tmp_path / "kept", keep_certificates=True))
    voided = members.Doorkeeper(hub := restore(backup, tmp_path / "voided"))
    node = kept.identify(certificate)
    for door, shown in (kept, invitation), (voided, invitation), (voided, certificate):
        with pytest.raises(Denied, match="Ask for a new invitation"):
            door.check(shown)

    with LinkedConsortium(tmp_path / "unused", "") as later:
        later.folder, later.hub = tmp_path, hub
        later.serve()
        renewed = enrolment.read_credentials(later.join("a")).certificate
    assert voided.identify(load_certificate(renewed)) == node


def test_a_study_goes_on_from_the_backup_at_no_second_cost(tmp_path):
    consortium, backup = Consortium(tmp_path), tmp_path / "hub.zip"
    proposal = submit(consortium.hub, make_study(training={"rounds": 6}))

    def back_up_then_die(name, request, reply):
        released = len(events(consortium.homes["b"], "released"))
        if released == 4 and not backup.exists():
            back_up(consortium.hub, backup)
        if released == 6:
            raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        consortium.conduct(proposal, back_up_then_die)
    consortium.hub = restore(backup, tmp_path / "new")
    assert consortium.conduct(proposal).state == "finished"
    assert (wait(consortium.hub, "trial") / "model.safetensors").exists()
    assert consortium.spent() == pytest.approx([3, 3], abs=1e-4)
    rounds = [(own["statistic"], own["round"]) for own in events(consortium.homes["b"], "released")]
    assert len(rounds) == len(set(rounds))
