"""Recognizes credentials in an environment's arguments, and keeps them out of messages."""

import re
from typing import Any

REDACTED = "<redacted>"
# A string argument of this form is replaced by the value of the environment variable NAME.
VARIABLE_REFERENCE = re.compile(r"\$\{env:(\w+)\}")

# A name is split into lowercase words, and its last words are matched.
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(password|passwd|pwd|passphrase|secret|credentials?|auth|authorization|cookie"
    r"|(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!mask_)token|(api|access|auth)token"
    r"|(api|access|account|auth|client|license|private|secret|subscription)_?key)$"
)
# A password in a URL's user information, or a `name=value` pair in a URL or a connection string.
_URL_PASSWORD = re.compile(r"\w+://[^/:@\s]*:([^/\s]+)@")
_NAMED_VALUE = re.compile(r"(?:^|[?&;\s])-*([\w-]+)=([^&;\s]+)")

_known_credentials: set[str] = set()


def is_credential_name(name: Any) -> bool:
    """Return whether `name` is that of a credential, such as `api_key` or `authToken`."""
    if not isinstance(name, str):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_CREDENTIAL_NAME.search(words))


def find_credentials(text: str, has_credential_name: bool) -> list[str]:
    """Return the credentials in the string argument `text`, apart from variable references.

    Args:
        text: The value.
        has_credential_name: Whether `is_credential_name` holds for it, or for a container of it.
    """
    if has_credential_name and not VARIABLE_REFERENCE.search(text):
        return [text] if text else []
    pairs = _NAMED_VALUE.findall(text)
    found = _URL_PASSWORD.findall(text) + [v for name, v in pairs if is_credential_name(name)]
    return [value for value in found if not VARIABLE_REFERENCE.fullmatch(value)]


def register_credential(value: str) -> None:
    """Make `redact_credentials` remove `value`, for the rest of this process's life."""
    if value:
        _known_credentials.add(value)


def redact_credentials(text: str) -> str:
    """Return `text` with every registered credential replaced by `REDACTED`."""
    for value in sorted(_known_credentials, key=len, reverse=True):
        # The boundaries keep a short credential from matching inside other words.
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", REDACTED, text)
    return text
