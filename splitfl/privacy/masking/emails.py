"""E-mail addresses as other programs and hurried people leave them: escaped, or with a stray space."""

import html
import re
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote

from splitfl.privacy.masking import words
from splitfl.privacy.masking.contacts import DOMAINS, is_no_email
from splitfl.privacy.masking.passage import Found
from splitfl.privacy.masking.phrases import UNSPACED

# One character as HTML, a URL, source code, Markdown or a typographer writes it, and characters that do not show.
_ESCAPE = re.compile(
    r"&(?:amp;)?(?:#\d{1,6}|#[xX][\da-fA-F]{1,5}|[a-zA-Z]{2,8});"
    r"|%(?:25)?[2-7][\da-fA-F]|%[c-dC-D][\da-fA-F]%[89abAB][\da-fA-F]"
    r"|\\u[\da-fA-F]{4}|\\x[\da-fA-F]{2}|\\{1,2}[_.@+*&'-]"
    r"|[\u2018\u2019\u2010\u2011\ufe6b\uff01-\uff5e\u00ad\u200b-\u200d\u2060\ufeff]"
)
_TYPOGRAPHIC = str.maketrans("\u2018\u2019\u2010\u2011", "''--", "\u00ad\u200b\u200c\u200d\u2060\ufeff")

_CHARACTER = rf"(?:[^\W{UNSPACED}]|[\u0300-\u036f])"
_LABEL = rf"(?:{_CHARACTER}|-){{1,63}}+"
_USER = re.compile(rf"""(?:"[^"\n]{{1,64}}"|{_CHARACTER}(?:{_CHARACTER}|[.%+'&*#$~-]| \.(?=\w)){{0,63}}+)$""")
_USER_CHARACTERS = 66
_AT = re.compile(r" ?@(?: |\r?\n)?")
_HOST = re.compile(
    r"\[(?:IPv6:)?[\da-fA-F.:]{3,45}\]"
    # A host that has no dot yet goes on after a stray space, or after a comma that was typed for the dot.
    rf"|{_LABEL}(?:(?:\. | \.|,|\.\r?\n)(?:{_LABEL}\.){{0,3}}(?:{DOMAINS})\b|(?:\.{_LABEL}){{1,8}})"
)
# Of the endings that are no words, so that the sentence after an address is not taken for its end.
_ENDING = re.compile(r"(?:\. | \.)(?:com|org|net|edu|gov|co\.uk|uk|au|nz|br|mx|za|jp)\b")
_FIRST_NAME = re.compile(r"(?<![\w.@'-])([^\W\d_]{1,32})\. $")


def disguised(text: str) -> Iterator[Found]:
    plain, starts = _unescaped(text)
    done = 0
    for at in _AT.finditer(plain):
        host = _HOST.match(plain, at.end())
        user = host and _USER.search(plain, max(done, at.start() - _USER_CHARACTERS), at.start())
        # A mention such as " @ann.lee" is no address. `contacts.spelled_emails` judges those that have spaces there.
        if not (host and user) or (" " in at[0] and not re.search(rf"\.(?:{DOMAINS})$", host[0])):
            continue
        if is_no_email(plain[user.start() : host.end()]):
            continue
        ending = _ENDING.match(plain, host.end())
        start, done = _start(plain, user), ending.end() if ending else host.end()
        yield Found(starts[start], starts[done], "email")


def _start(text: str, user: re.Match[str]) -> int:
    """In "bea. marsh@", the name belongs to the address. In "ask the team. bob@", a sentence has ended."""
    before = _FIRST_NAME.search(text, max(0, user.start() - 40), user.start())
    if not before or "." in user[0] or before[1][0].isupper() != user[0][0].isupper():
        return user.start()
    name = words.folded(before[1])
    is_name = (
        len(name) == 1 or not words.is_ordinary(name) or (words.is_listed(name) and not words.is_very_common(name))
    )
    return before.start() if is_name else user.start()


def _unescaped(text: str) -> tuple[str, list[int] | range]:
    """With the place in `text` of each of its characters, and of its end."""
    if not _ESCAPE.search(text):
        return text, range(len(text) + 1)
    pieces, starts, done = list[str](), list[int](), 0
    for escape in _ESCAPE.finditer(text):
        meant = _meant(escape[0])
        if len(meant) > 1:
            continue
        pieces += [text[done : escape.start()], meant]
        starts += range(done, escape.start() + len(meant))
        done = escape.end()
    return "".join(pieces) + text[done:], [*starts, *range(done, len(text) + 1)]


def _meant(escape: str) -> str:
    if escape.startswith("&"):
        character = html.unescape(html.unescape(escape))
    elif escape.startswith("%"):
        character = unquote(unquote(escape))
    elif escape.startswith(("\\u", "\\x")):
        character = chr(int(escape[2:], 16))
    else:
        character = escape[-1]
    return unicodedata.normalize("NFKC", character.translate(_TYPOGRAPHIC))
