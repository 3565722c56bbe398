"""What a registry keeps on disk only while a study is open: frozen weights, a key and a cache."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import NDArray

from ..privacy.policy import Refusal, Refused
from ..privacy.randomness import system_key
from ..protocol.home import write_private
from ..protocol.identity import digest
from ..study.coders import has_frozen_weights
from ..study.errors import EpsiloError
from ..study.schema import Study
from .home import RegistryHome


@dataclass(frozen=True)
class Workspace:
    home: RegistryHome
    proposal: str

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-f]{64}", self.proposal):  # it becomes part of paths
            raise EpsiloError(f"{self.home.database.path}: A study's digest has been altered.")

    @property
    def _frozen(self) -> Path:
        return self.home.subfolder("frozen") / self.proposal

    @property
    def _secret(self) -> Path:
        return self.home.subfolder("noise") / self.proposal

    def make_secret(self) -> None:
        """No backup holds it, since its noise would cancel if it were used twice."""
        write_private(self._secret, system_key())

    def read_secret(self) -> bytes:
        try:
            return self._secret.read_bytes()
        except FileNotFoundError:
            raise EpsiloError(
                f"{self._secret}: This is lost, so withdraw from the study."
            ) from None

    def receive(self, study: Study, frozen: NDArray | None) -> None:
        """Store the public weights that come with a proposal, if they are those that it names."""
        if has_frozen_weights(study.model):
            if frozen is None or digest(frozen.data) != study.attachments.weights_sha256:
                raise Refused(Refusal.MALFORMED)
            write_private(self._frozen, frozen.data)

    def complete(self, study: Study) -> Study:
        """Return the study with the weights that came beside it."""
        needed = has_frozen_weights(study.model)
        return study.with_weights(self._frozen.read_bytes() if needed else None)

    def cache(self, records: int) -> Path:
        """Return a folder for the study's records. A removal renumbers them, and leaves fewer."""
        folder = self.home.subfolder("cache") / f"{self.proposal}.{records}"
        self.clear_cache(keep=folder)
        folder.mkdir(0o700, exist_ok=True)
        return folder

    def clear_cache(self, keep: Path | None = None) -> None:
        for folder in self.home.subfolder("cache").glob(f"{self.proposal}.*"):
            if folder != keep:
                shutil.rmtree(folder, ignore_errors=True)  # Windows keeps what is still mapped

    def clear(self) -> None:
        self.clear_cache()
        self._frozen.unlink(missing_ok=True)
        self._secret.unlink(missing_ok=True)
