"""The commands that look after a home."""

import json


def test_a_registry_is_backed_up_examined_and_restored(epsilo):
    epsilo("registry init utah --home utah --max-epsilon 8")
    assert "will ask what was spent" in epsilo("registry backup --home utah --out bare.zip")
    assert "--spent 0" in epsilo("registry restore bare.zip --home stated", status=2)
    assert "by your word" in epsilo("registry restore bare.zip --home stated --spent 2 --spent 1")
    assert 2 < json.loads(epsilo("registry budget --home stated --json"))["epsilon_spent"] < 3

    assert "or --off" in epsilo("registry witness --home utah", status=2)
    epsilo("registry witness safe/utah.witness --home utah")
    epsilo("registry backup --home utah --out utah.zip")
    restored = epsilo("registry restore utah.zip --home new")
    assert epsilo("registry fingerprint --home utah") in restored
    assert "by the witness" in restored
    findings = json.loads(epsilo("registry doctor --home utah --json", status=1))
    assert "old copy" in next(own["text"] for own in findings if own["check"] == "ledger")
    assert "Ask the coordinator for a new invitation" in epsilo(
        "registry doctor --home new", status=1
    )


def test_the_coordinator_is_backed_up_and_restored(epsilo):
    epsilo("coordinator init --home hub --address localhost:8443")
    epsilo("coordinator backup --home hub --out hub.zip")
    assert "coordinator restore" in epsilo("registry restore hub.zip --home new", status=2)
    assert "localhost:8443" in epsilo("coordinator restore hub.zip --home new")
    assert "restored" in epsilo("coordinator log --home new")
