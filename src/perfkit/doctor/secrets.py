"""Keeps credentials out of findings, which people paste into tickets."""

import re

_HIDDEN = "***"
_SECRET_NAME = (
    r"[\w-]{0,40}(?:(?<![a-z])token|[a-z]Token|secret|passw(?:or)?d|api[_-]?key|access[_-]?key"
    r"|account[_-]?key|signature|credential|cookie)(?:[_-]?(?:key|id))?"
)
_SECRETS = re.compile(
    r"(?<=://)()[^\s/@]{1,500}(?=@)"
    r"|\b((?:Bearer|Basic) )(?=[\w.~+/=-]*[\d=.])[\w.~+/=-]{8,}"
    r"|(\bauthorization['\"]?\s?[:=,]\s?['\"]?(?:(?:Bearer|Basic|Token) )?)[^\s'\"]{4,}"
    r"|([?&](?:sig|key|auth)=)[^\s&'\"]+"
    rf"|((?<![\w-]){_SECRET_NAME}['\"]?(?:=|: ?)['\"]?)(?!\$\{{|-?\d{{1,9}}\b)[^\s&'\",;]{{4,}}"
    r"|\b()(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|nvapi-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,}\.[\w.-]{8,})",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    return _SECRETS.sub(lambda match: match[match.lastindex or 0] + _HIDDEN, text)
