"""The parts of a tracking address that may be stored and printed. Any other part counts as a secret.

No URL parser is used, as each one misreads a password with an unescaped @, / or ? in a different way.
"""

import re
from urllib.parse import unquote, unquote_plus

HIDDEN = "…"

_LOCATION = re.compile(r"(?:[\w.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?(?:/[\w./~%-]*)?")
_HARMLESS_OPTION = re.compile(
    r"(?:charset|dbname|driver|host|options|port|service|sslmode|sslrootcert|timeout|unix_socket)=[\w./+%=,-]*"
)


def harmless(uri: str) -> str:
    """The address without secrets: its scheme, host, port, path, and the options that only say how to connect.

    Where these cannot be told from a password, HIDDEN stands for them.
    """
    scheme, separator, rest = uri.partition("://")
    if not separator or not re.fullmatch(r"[\w+]+", scheme):
        return uri if re.fullmatch(r"[\w./~-]*", uri) else HIDDEN
    location, _, query = rest.partition("?")
    if not (scheme.startswith("sqlite") and location.startswith("/")):
        location = location.rpartition("@")[2]
        if "@" in query or not _LOCATION.fullmatch(location):  # the ? may be a part of the password
            return f"{scheme}://{HIDDEN}"
    options = "&".join(filter(_HARMLESS_OPTION.fullmatch, query.split("&")))
    return f"{scheme}://{location}" + (f"?{options}" if options else "")


def secrets_in(uri: str) -> set[str]:
    """The pieces of an address that `harmless` leaves out, in each form that an error message may quote."""

    def pieces(text: str) -> set[str]:
        forms = (text, unquote(text), unquote_plus(text))
        return {piece for form in forms for piece in re.split(r"[\s@/:;&=?#{}]+", form) if piece}

    return pieces(uri) - pieces(harmless(uri))
