"""Passwords and access tokens."""

import itertools
import re
from collections.abc import Iterator

from splitfl.privacy.masking import words
from splitfl.privacy.masking.passage import Found, Passage

_PASSWORD = re.compile(
    r"(?<![a-z])(?:pass ?(?:word|wd|phrase|code)s?|pas+wo?r?d|pwd?|p/w|pass|passwort|kennwort|mot de passe|mdp"
    r"|contraseña"
    r"|clave|senha|wachtwoord|has[lł]o|l[oö]senord|(?:wi-?fi|network|wpa2?) key|(?:secret|security) (?:word|answer)"
    r"|memorable (?:word|info)"
    r"|login|log ?in with|creds|credentials)(?![a-z])",
    re.I,
)
# What announces the value itself, which may then be any word.
_IS = re.compile(
    r"[\"']?(?: ?[:=]+>? ?| (?:is|was|ist|est|es|é|to|used to be|should be|of)(?: now| still| just)?:? )$", re.I
)
_QUOTED = re.compile(r"[\"'`\u201c\u2018]([^\n\"'`\u201d\u2019]{4,64})[\"'`\u201d\u2019]")
_CHUNK = re.compile(r"[^\s=:\"'`,;\u201c\u201d]{1,200}")
_IN_URL = re.compile(r"://[^\s:/@]{1,64}:([^\s/]{1,128})@")
_NO_PASSWORD = re.compile(
    r".*@.*\.[a-z]{2,}|//.*|www\..*|\d+(?:st|nd|rd|th|[ap]m|x|h|hrs?|mins?|-\w+)|v?[\d./-]+|0x\w+|[A-Z]+[-_]?\d{1,5}"
    r"|[a-z]{2,}(?:[A-Z][a-z]+){2,}\d?|[A-Z]+(?:[-_][A-Z\d]+)+|2fa|\W+|[<{\[$].*[>}\]]|.*\.(?:com|org|net|png|jpg"
    r"|pdf|txt|html|py|js)\b.*|[A-Za-z_.]+\(.*"
)
_TRIED = re.compile(
    r"\b(?:tried|trying|typed?|typing|enter(?:ed)?|us(?:e|ed|ing)|it'?s|is|was|to|or|and|then)\W{1,3}$", re.I
)
_SIGNING_IN = re.compile(r"\b(?:log(?:ging|ged)? ?(?:me )?[io]n|sign(?:ing)? ?in|locked|key is)\b", re.I)
_AFTER_CARD = re.compile(
    r"\d{4}[ ,]{1,3}(?:exp\w{0,6}[ :]{1,2})?[01]\d/(?:20)?\d\d[ ,]{1,3}(\d{3,4})\b(?![ -]?\d)", re.I
)
_WORDS_AFTER, _CHARACTERS_AFTER = 9, 160
_PHRASE = re.compile(r"[^\W\d_]{2,24}+(?: [^\W_]{1,24}+){2,7}")
# What people say about a password.
_DESCRIPTION = re.compile(
    r"\w{3,}(?:ed|ing|ly|able)|min(?:imum)?|max(?:imum)?|length|char(?:acter)?s?|letters?|digits?|symbols?|reset|field"
    r"|link|error|invalid|incorrect|weak|strong|short|broken|empty|blank|fine|pretty|quite|super|kinda"
)
_FEWEST_WORDS = 3

# The prefixes that services give their keys, so that scanners find them.
_PREFIXED = re.compile(
    r"(?<![\w-])(?:(?:[sprw]k|whsec|gh[pousr]|github_pat|glpat|xox[a-z]|xapp|hf|npm|pypi|shp[a-z]{2}|dop_v1"
    r"|sq0[a-z]{3})"
    r"[_-](?=[\w-]{0,60}?(?:\d|[a-z][A-Z]))[\w-]{12,400}|(?:AKIA|ASIA)[A-Z\d]{12,20}|AIza[\w-]{20,60}"
    r"|ya29\.[\w-]{20,400}"
    r"|SG\.[\w.-]{20,100}|eyJ[\w-]{8,1000}(?:\.[\w-]{2,1000}){0,2})"
)
_LONG = re.compile(r"(?<![\w+/-])[A-Za-z\d][A-Za-z\d_+/-]{11,999}={0,2}")
_TOKEN_LABEL = re.compile(
    r"(?:token|secret|bearer|basic|auth\w{0,10}|api ?-?key|\bkey|cookie|session(?: ?id)?|\bsid|\bpat|\bjwt|\bsig)\b"
    r"[^\n\d]{0,32}\n?$",
    re.I,
)
_HEX_KEY = re.compile(r"[\da-f]{32,128}")
_DIGEST = re.compile(r"commit|hash|sha\d|md5|checksum|digest|etag|\b(?:git|rev|merged?|sha|id)\b", re.I)
_KEY_LINE = re.compile(r"[A-Za-z\d+/]{16,999}={0,2}")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----[A-Za-z\d+/=\s\\]{16,8000}")


def passwords(passage: Passage) -> Iterator[Found]:
    text = passage.text
    for match in itertools.chain(_IN_URL.finditer(text), _AFTER_CARD.finditer(text)):
        yield Found(*match.span(1), "password")
    for label in _PASSWORD.finditer(text):
        yield from itertools.islice(_after_label(text, label.end(), label[0].lower()), 2)
    if label_before := _PASSWORD.search(passage.question(0)):
        yield from itertools.islice(_after_label(text, 0, label_before[0].lower()), 1)
    for chunk in _CHUNK.finditer(text):
        start, stop = _trimmed(text, *chunk.span())
        value = text[start:stop]
        is_password = _is_strong(value) or (_looks_secret(value) and _is_about_passwords(passage, start, stop))
        if is_password and not passage.is_harmless(start, stop):
            yield Found(start, stop, "password")


def _is_about_passwords(passage: Passage, start: int, stop: int) -> bool:
    """As in "tried hunter2 as the password", and in "the password fails" with "i typed hunter2" after it."""
    if _PASSWORD.search(passage.text[stop : stop + 32]):
        return True
    around = passage.lead(start) + passage.text[stop : stop + 64]
    return bool(_TRIED.search(passage.lead(start, 24)) and (_PASSWORD.search(around) or _SIGNING_IN.search(around)))


def _after_label(text: str, place: int, label: str) -> Iterator[Found]:
    is_sure = label not in ("pass", "login", "clave") and not label.endswith("with")
    chunks = _CHUNK.finditer(text, place, place + _CHARACTERS_AFTER + 200)
    for chunk in itertools.islice(chunks, _WORDS_AFTER if is_sure else 4):
        start, stop = _trimmed(text, *chunk.span())
        value, gap = text[start:stop], text[place:start]
        if len(gap) > _CHARACTERS_AFTER or re.search(r"\b(?:error|code|order|ticket|version|ref)\W{0,3}$", gap, re.I):
            return
        quoted = _QUOTED.match(text, start - 1) if start else None
        is_announced = bool(_IS.match(gap.rstrip("\"'`\u201c")))
        is_whole_answer = not place and len(text.split(maxsplit=1)) == 1
        if quoted and is_sure and is_announced:
            yield Found(*quoted.span(1), "password")
            return
        if is_sure and is_announced and _IS.fullmatch(gap) and (end := _end_of_passphrase(text, start)):
            yield Found(start, end, "password")
            return
        if (
            (is_sure and not gap.strip() and len(value) > 7 and value.isalpha() and not _is_word(words.folded(value)))
            or _looks_secret(value)
            or (is_sure and (is_announced or is_whole_answer) and _is_no_word(value, gap))
        ):
            yield Found(start, stop, "password")


def _end_of_passphrase(text: str, start: int) -> int | None:
    """Of several words that make no sentence, as in "correct horse battery staple"."""
    if not (phrase := _PHRASE.match(text, start)):
        return None
    parts = list(itertools.takewhile(lambda word: not words.is_very_common(words.folded(word)), phrase[0].split()))
    if len(parts) < _FEWEST_WORDS or any(_DESCRIPTION.fullmatch(word.lower()) for word in parts[:_FEWEST_WORDS]):
        return None
    return start + len(" ".join(parts))


def _trimmed(text: str, start: int, stop: int) -> tuple[int, int]:
    """Without the brackets and the full stop around it."""
    value = text[start:stop]
    inner = value.lstrip("([")
    start += len(value) - len(inner)
    return start, start + len(inner.rstrip(".)]?"))


def _looks_secret(value: str) -> bool:
    if len(value) < 6 or (not value.isascii() and not re.search(r"\d", value)) or _NO_PASSWORD.fullmatch(value):
        return False
    return bool(re.search(r"[^\W\d]", value) and re.search(r"\d|\w[!@#$%^&*+~]+\w|[#$%^&+@]$", value))


def _is_no_word(value: str, gap: str) -> bool:
    """After "password:" any word counts, and after "password is" one that does not describe a password."""
    word = words.folded(value.rstrip("!"))
    if len(word) < 4 or not any(map(str.isalnum, word)) or words.is_very_common(word) or value[0] in "<{$/":
        return False
    if "=" in gap or not word.replace("-", "").isalpha() or word.count("-") > 1:
        return True
    if "-" in word or (word.endswith(("ed", "ing", "ly", "able", "ive", "ect", "id")) and _is_word(word)):
        return False
    if word.startswith(("reset", "forgot", "change", "unknown", "case")):
        return False
    is_thing = not (words.is_adjective(word) or gap.rstrip().endswith("to")) and not words.is_common(word)
    return ":" in gap or is_thing or not words.is_ordinary(word)


def _is_word(word: str) -> bool:
    return words.is_known(word) or words.is_mistyped(word)


def _is_strong(value: str) -> bool:
    """With letters, digits and a symbol that ordinary codes lack, or if it is random, it needs no label."""
    if not 8 <= len(value) <= 40 or value.isalpha() or re.search(r"[/\\\[{<]", value) or _NO_PASSWORD.fullmatch(value):
        return False
    if re.search(r"@v?\d+[.x]|@[\^~]?\d\d?$|@\^|&\w+;|%[\dA-F]{2}|^[$#]\d|#\d{5}", value):
        return False
    if re.fullmatch(r"[A-Z]?[a-z]{4,}\d{2,4}!{1,3}", value):
        return True
    if re.fullmatch(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z\d-]{8,23}", value) and _changes(value) > 3:
        return True
    # An exclamation mark at its end may be the sentence's.
    is_mixed = re.search(r"[!@#$%^&*]", value if re.search(r"[A-Z].*[A-Z\d].*[a-z]", value) else value.rstrip("!"))
    return bool(is_mixed and re.search(r"[a-z].*[a-z]", value) and re.search(r"\d", value))


def _changes(value: str) -> int:
    """Between small letters, capitals and digits. A random string has many."""
    return len(re.findall(r"[a-z](?=-?[A-Z\d])|\d(?=-?[A-Za-z])|[A-Z](?=\d)", value))


def tokens(passage: Passage) -> Iterator[Found]:
    text = passage.text
    for match in _PREFIXED.finditer(text):
        yield Found(*match.span(), "token")
    for block in _PRIVATE_KEY.finditer(text):
        yield from (Found(*line.span(), "token") for line in _KEY_LINE.finditer(text, *block.span()))
    for match in _LONG.finditer(text):
        value = match[0]
        changes = _changes(value)
        if changes < 3 or not re.search(r"\d|(?:[A-Z]{2}.*){3}", value[:80]) or passage.is_harmless(*match.span()):
            continue
        has_both_cases = value not in (value.lower(), value.upper())
        is_random = has_both_cases and len(value) >= 24 and changes > len(value) / 5
        is_random |= bool(_HEX_KEY.fullmatch(value)) and not _DIGEST.search(passage.lead(match.start(), 56))
        is_in_link = text[match.start() - 1 : match.start()] in (".", ",") and "/" in value
        if (is_random and not is_in_link) or _TOKEN_LABEL.search(passage.lead(match.start(), 56)):
            yield Found(*match.span(), "token")
