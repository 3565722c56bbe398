"""Who may sign in to a home's console. There is no account until its owner makes one."""

import secrets
import unicodedata
from typing import Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from pydantic import ValidationError

from ..protocol.home import ACCOUNTS, Home, operator
from ..study.errors import EpsiloError, suggest
from ..study.frozen import Frozen

SHORTEST_PASSWORD, LONGEST_PASSWORD = 12, 1000
LONGEST_NAME = 60


class _Accounts(Frozen):
    format: Literal[1] = 1
    hashes: dict[str, str] = {}


def list_accounts(home: Home) -> dict[str, str]:
    """Return each account's name, with the hash of its password."""
    try:
        return _Accounts.model_validate_json(home.get(ACCOUNTS) or "{}").hashes
    except ValidationError:
        raise EpsiloError(
            f"{home.database.path}: The console's accounts are in another format. Upgrade Epsilo."
        ) from None


def set_password(home: Home, name: str, password: str, *, by: str | None = None) -> None:
    """Make an account, or reset its password, which signs it out everywhere."""
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= LONGEST_NAME):
        raise EpsiloError(
            f"{name!r:.80} is not a name. Give 1 to {LONGEST_NAME} characters, with no space at "
            "either end."
        )
    if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
        raise EpsiloError(
            f"A password has {SHORTEST_PASSWORD} to {LONGEST_PASSWORD:,} characters. "
            "A few unrelated words make a good one."
        )
    hashed = _hash(password)
    with home.database.transaction():
        home[ACCOUNTS] = _Accounts(hashes=list_accounts(home) | {name: hashed}).model_dump_json()
        home.log.append("password set", account=name, by=operator(by))


def remove_account(home: Home, name: str, *, by: str | None = None) -> None:
    with home.database.transaction():
        hashes = list_accounts(home)
        if hashes.pop(name, None) is None:
            hint = suggest(name, hashes) if hashes else "There is none."
            raise EpsiloError(f"No account is named {name!r}. {hint}")
        home[ACCOUNTS] = _Accounts(hashes=hashes).model_dump_json()
        home.log.append("account removed", account=name, by=operator(by))


def is_password(password: str, hashed: str | None) -> bool:
    """It takes as long for an account that does not exist, so that none is given away."""
    if hashed is None:
        _hash(password)
        return False
    try:
        Argon2id.verify_phc_encoded(_encode(password), hashed)
    except InvalidKey:
        return False
    return True


def _hash(password: str) -> str:
    salt = secrets.token_bytes(16)
    argon = Argon2id(salt=salt, length=32, iterations=2, lanes=1, memory_cost=19 * 1024)
    return argon.derive_phc_encoded(_encode(password))


def _encode(password: str) -> bytes:
    """A terminal and a browser may spell an accent differently."""
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")
