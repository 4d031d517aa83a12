"""Removing credentials from source addresses before they reach a message or a result."""

import re


def redact_credentials(address: str) -> str:
    """Return `address` without its user and password, its query, and a pipeline's credentials.

    The scheme may be missing, or be followed by one slash, which is what `pathlib.Path` makes of a URL.
    """
    address, has_userinfo = re.subn(r"(?s)(:/+).*@", r"\1***@", address)
    if not has_userinfo:
        address = re.sub(r"(?s)[^\s/:]*:.*@", "***@", address)
    address = re.sub(r"((?::/|@)[^\s?]*)\?\S*", r"\1?***", address)
    return re.sub(r"""(?i)((?:pw|pwd|pass\w*|token|secret|key)\s*=\s*)("[^"]*"|'[^']*'|\S+)""", r"\1***", address)
