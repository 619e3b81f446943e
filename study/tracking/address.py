"""The parts of a tracking address that may be stored and printed. Any other part counts as a secret.

No parser is asked, as each reads a password with an unescaped @, / or ? in its own wrong way.
"""

import re
from urllib.parse import unquote, unquote_plus

HIDDEN = "…"

_PLACE = re.compile(r"(?:[\w.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?(?:/[\w./~%-]*)?")
_HARMLESS_OPTION = re.compile(
    r"(?:charset|dbname|driver|host|options|port|service|sslmode|sslrootcert|timeout|unix_socket)=[\w./+%=,-]*"
)


def harmless(uri: str) -> str:
    """The scheme, the host, the port, the path and the options that only say where and how to connect."""
    scheme, separator, rest = uri.partition("://")
    if not separator or not re.fullmatch(r"[\w+]+", scheme):
        return uri if re.fullmatch(r"[\w./~-]*", uri) else HIDDEN
    place, _, query = rest.partition("?")
    if not (scheme.startswith("sqlite") and place.startswith("/")):
        place = place.rpartition("@")[2]
        if "@" in query or not _PLACE.fullmatch(place):  # the ? may be a part of the password
            return f"{scheme}://{HIDDEN}"
    options = "&".join(filter(_HARMLESS_OPTION.fullmatch, query.split("&")))
    return f"{scheme}://{place}" + (f"?{options}" if options else "")


def secrets_in(uri: str) -> set[str]:
    """The pieces of the rest, as an error message may quote them."""

    def pieces(text: str) -> set[str]:
        forms = (text, unquote(text), unquote_plus(text))
        return {piece for form in forms for piece in re.split(r"[\s@/:;&=?#{}]+", form) if piece}

    return pieces(uri) - pieces(harmless(uri))
