"""What a registry keeps on disk only while a study is open: frozen weights, and a cache."""

import shutil
from pathlib import Path

from numpy.typing import NDArray

from ..privacy.policy import Refusal, Refused
from ..protocol.home import write_private
from ..protocol.identity import digest
from ..protocol.messages import Proposal
from ..study.coders import has_frozen_weights
from ..study.schema import Study
from .home import RegistryHome
from .studies import Case, list_cases


class Workspace:
    def __init__(self, home: RegistryHome) -> None:
        self._home = home
        self._frozen, self._cache = home.subfolder("frozen"), home.subfolder("cache")

    def receive(self, proposal: Proposal, frozen: NDArray | None) -> None:
        """Store the public weights that come with a proposal, if they are those that it names."""
        if proposal.study is not None and has_frozen_weights(proposal.study.model):
            if frozen is None or digest(frozen.data) != proposal.study.attachments.weights_sha256:
                raise Refused(Refusal.MALFORMED)
            write_private(self._frozen / proposal.digest, frozen.data)

    def complete(self, case: Case) -> Study:
        """Return the study with the weights that came beside it."""
        needed = has_frozen_weights(case.study.model)
        return case.study.with_weights(
            (self._frozen / case.digest).read_bytes() if needed else None
        )

    def cache(self, study: str, records: int) -> Path:
        """Return a folder for one study's records. A removal renumbers them, and leaves fewer."""
        (folder := self._cache / f"{study}.{records}").mkdir(0o700, parents=True, exist_ok=True)
        return folder

    def tidy(self) -> None:
        """Delete what belongs to no open study."""
        needed = {case.digest for case in list_cases(self._home) if case.is_open}
        for path in self._frozen.iterdir():
            if path.name not in needed:
                path.unlink(missing_ok=True)
        for path in self._cache.iterdir():
            if path.stem not in needed:
                shutil.rmtree(path, ignore_errors=True)  # Windows keeps what is still mapped
