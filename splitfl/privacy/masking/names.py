"""People's names in any letter case: by word lists, by the words that introduce a name, and by a named-entity model."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from splitfl.privacy.masking import tagger, words
from splitfl.privacy.masking.passage import Found, Passage
from splitfl.privacy.masking.phrases import UNSPACED, WORD

_LETTERS = rf"(?:[^\W\d_{UNSPACED}][\u0300-\u036f]*){{1,40}}+"
# Not a part of a path, an address or a code.
_WORD = re.compile(
    rf"(?<![\w@/\\])(?<![a-z\d]\.(?=[a-z]))(?<!\w['\u2019])(?:[odOD]['\u2019])?{_LETTERS}(?:-{_LETTERS}){{0,2}}"
    r"(?![\w@/\\]|\.[a-z]|['\u2019]t\b)"
)
# After these, nearly any word is a name.
_INTRODUCTION = re.compile(
    r"(?:\b(?:(?:my|his|her|full|first|last|given|family|middle|maiden|legal|customer|patient|holder|'s|the) ?name"
    r"|surname|(?:card|account|policy) ?holder|nombre|nome|nom|vorname|nachname|mein name|naam)(?:'?s)?"
    r"(?: on (?:the|my) \w+)?(?: is| was| ist| es| est| é| of)?[\"']?[ :=-]{1,3}[\"']?"
    r"|\bname on (?:the |my )?\w+(?: is| was|:|=) ?"
    r"|(?:^|[\n,.;\d] ?)name(?:'?s| is| ?[:=-])? ?"
    r"|\b(?:mr|mrs|miss|mx|dr|prof|herrn?|frau|mme|madame|monsieur|sra?|se[nñ]ora?|signora?|(?<!\d )ms)\.? "
    r"|\b(?:je m'appelle|me llamo|ich hei(?:ss|ß)e|mi chiamo|me chamo|ik heet|attn:?|c/o) )$",
    re.I,
)
# After these, a word is a name unless it is an ordinary one.
_HINT = re.compile(
    r"\b(?:i'?m|i am|this is|it'?s|hi|hello|hey|dear|morning|afternoon|thanks|thank you|thx|cheers|regards|best"
    r"|sincerely"
    r"|bye|sorry|signed|named|called|call me|ask(?:ed)?(?: for)?|tell|told|nan|gran(?:d?(?:ma|pa|mother|father|son"
    r"|daughter))?|aunt|uncle|cousin"
    r"|passenger|guest|holder|under|(?:spoke|speak|speaking|talked|talking|chatting) (?:to|with)"
    r"|behalf of|belongs to|wife|husband|partner|son|daughter|mum|mom|mother|dad|father|brother|sister|friend|colleague"
    r"|manager|boss|neighbou?r|landlord|tenant|agent|customer|patient|caller|client|driver|nurse|doctor|payee|recipient"
    r"|beneficiary|cc|from:|to:|hallo|bonjour|hola|ciao|ich bin|soy|sono)(?: is)?[ ,:!\n-]{1,3}$",
    re.I,
)
_ASKED = re.compile(r"(?<!user )(?<!file )(?<!product )\b(?:sur)?name\b|who (?:am i|is this|is calling)", re.I)
_OPENING = re.compile(r"(?:\n|\w: |\? )(?:(?:sure|yes|yeah|yep|ok|its|it's|it is)[ ,.:]{1,2}){0,3}$", re.I)
_THING = re.compile(r"\b(?:the|a|an|in|at|near|my|your|our|on|via|using|new|san|st|los|las|el|la) $", re.I)
_INITIALS = re.compile(r"(?<![\w'\u2019/.-])(?:[a-z]\. ?|[b-hj-mopstvwz] ){1,3}(?:(?:de|van|von|der|den) ){0,2}$", re.I)
# Around a name that stands by itself, as in a signature or a list of someone's details.
_ALONE_BEFORE = re.compile(r"(?:[\n,;:]|\d|\s-|\b(?:for|from|is|to|with|by)) ?$", re.I)
_ALONE_AFTER = re.compile(r" ?(?:$|[\n,;.(]|\+?\d{3}|(?:here|speaking|dob|born|from|and|btw)\b)", re.I)
_PARTICLES = re.compile("de|da|di|del|della|dos|du|van|von|der|den|ten|ter|la|le|al|el|bin|binti|ibn|mac|mc|ni|ben|abu")
_PARTICLE_BEFORE = re.compile(rf"\b(?:{_PARTICLES.pattern}) $", re.I)
# Some country has each of these as a given name.
_NO_NAMES = ("my", "an", "the", "so", "no", "on", "in", "me", "do", "he", "can", "than")
_LONGEST = 4


class _Word(NamedTuple):
    start: int
    stop: int
    text: str
    is_given: bool
    is_listed: bool
    is_ordinary: bool
    is_very_common: bool

    @property
    def is_unusual(self) -> bool:
        return not self.is_ordinary and len(self.text) > 1


def find(passage: Passage, model: str | None) -> Iterator[Found]:
    """Each word of a name by itself."""
    text = passage.text
    all_words = [_word(match) for match in _WORD.finditer(text)]
    sure, likely = list[_Word](), list[_Word]()
    first = 0
    while first < len(all_words):
        run = _run(text, all_words, first)
        count, is_sure = _length(passage, run)
        (sure if is_sure or (count > 1 and run[0].is_given) else likely).extend(run[:count])
        first += max(1, count)
    spans = [(word.start, word.stop) for word in sure]
    is_other = bytearray(len(text))
    if model and any(map(str.isalpha, text)):
        for start, stop, is_person in tagger.entities(model, _capitalised(text, all_words, {*sure, *likely})):
            if is_person:
                spans.append((start, stop))
            else:
                is_other[start:stop] = b"\1" * (stop - start)
    spans += [(word.start, word.stop) for word in likely if not is_other[word.start]]
    spans += [match.span() for start, _ in spans if (match := _INITIALS.search(text, max(0, start - 12), start))]
    is_named = bytearray(len(text))
    for start, stop in spans:
        is_named[start:stop] = b"\1" * (stop - start)
    for word in WORD.finditer(text):
        if word[0][0].isalpha() and any(is_named[word.start() : word.end()]) and not _is_misread(text, word):
            yield Found(*word.span(), "name")


def _word(match: re.Match[str]) -> _Word:
    word = words.folded(match[0])
    parts, whole = re.split(r"['\u2019-]", word), words.is_listed(word)
    return _Word(
        *match.span(),
        match[0],
        is_given=parts[0] in words.names().given and word not in words.names().places,
        is_listed=whole or all(map(words.is_listed, parts[len(parts[0]) == 1 :] or parts)),
        is_ordinary=all(len(part) == 1 or words.is_ordinary(part) for part in parts) and not (whole and parts[1:]),
        is_very_common=words.is_very_common(word),
    )


def _is_strange(word: _Word) -> bool:
    """Neither a word nor a mistyped one."""
    name = words.folded(word.text)
    return word.is_unusual and len(name) > 3 and (word.is_listed or not words.is_mistyped(name))


def _run(text: str, all_words: list[_Word], first: int) -> list[_Word]:
    """The words from there on that only spaces part."""
    run = [all_words[first]]
    for word in all_words[first + 1 : first + _LONGEST + 2]:
        gap = text[run[-1].stop : word.start]
        if gap not in (" ", "  ") and not (gap == ". " and len(run[-1].text) == 1):
            break
        run.append(word)
    return run


def _length(passage: Passage, run: list[_Word]) -> tuple[int, bool]:
    """How many of those words are a name, and whether that holds whatever a model says."""
    word = run[0]
    if word.is_ordinary and not word.is_listed and not word.text[0].isupper() and len(word.text) > 1:
        return 0, False
    lead, count = passage.lead(word.start, 48), 1 + _more(run)
    if count == 1 and word.is_listed and run[1:] and _is_plain_surname(passage.text, word, run[1]):
        count = 2
    has_surname = any(one.is_unusual and len(one.text) > 2 for one in run[1:count])
    has_listed_surname = any(one.is_unusual and one.is_listed for one in run[1:count])
    is_answer = _OPENING.search(lead) and _ASKED.search(passage.question(word.start))
    if _INTRODUCTION.search(lead) or is_answer:
        is_word = word.is_very_common or (word.is_ordinary and (is_answer or not word.is_listed))
        is_full_name = word.is_given and count > 1 and run[count - 1].is_listed
        is_initial = len(word.text) == 1 and word.text.lower() not in "ai"
        if not is_word or (word.is_listed and has_surname) or (is_full_name and word.text.lower() not in _NO_NAMES):
            return count, True
        if (is_initial and count > 1) or (word.text.istitle() and not is_answer and not word.is_very_common):
            return count, True
    if _HINT.search(lead):
        if word.is_unusual and (word.is_given or has_surname):
            return count, True
        if word.is_given and (has_surname or (not word.is_very_common and (count > 1 or word.text.istitle()))):
            return count, count > 1
        name = words.folded(word.text)
        is_usual = (
            word.is_given and name in words.names().usual and not (word.is_very_common or words.is_adjective(name))
        )
        if is_usual and _ALONE_AFTER.match(passage.text, word.stop) and name not in _NO_NAMES:
            return count, False
        is_alone = _ALONE_AFTER.match(passage.text, run[count - 1].stop)
        if is_alone and word.is_unusual and len(name) > 2 and re.search("[aeiouy]", name) and not words.is_known(name):
            return count, False
        if word.is_unusual and len(word.text) > 2 and (word.is_listed or word.text.istitle() or _is_strange(word)):
            return count, False
    if len(word.text) < 3 or word.is_very_common:
        return 0, False
    if count > 1 and _ALONE_BEFORE.search(lead) and _ALONE_AFTER.match(passage.text, run[count - 1].stop):
        last = run[count - 1]
        if (_is_strange(word) or word.is_given) and _is_strange(last):
            return count, False
    if word.is_given and word.is_unusual and has_listed_surname:
        return count, not _THING.search(lead)
    if _THING.search(lead):
        return 0, False
    if (word.is_given or word.is_unusual) and has_listed_surname:
        return count, False
    if word.is_given and word.is_unusual and (count > 1 or len(word.text) > 3 or word.text.istitle()):
        return count, False
    return 0, False


def _is_plain_surname(text: str, given: _Word, word: _Word) -> bool:
    """A short one, or one that is an ordinary word too, counts where the name ends with it."""
    name = words.folded(word.text)
    if given.is_very_common or word.is_very_common or len(name) < 2 or not _ALONE_AFTER.match(text, word.stop):
        return False
    if len(name) == 2:
        return word.is_listed
    return given.is_given and given.is_unusual and not words.is_common(name) and not name.endswith(("ed", "ing", "s"))


def _more(run: list[_Word]) -> int:
    """How many words after the first may be middle names and surnames."""
    count, is_title = 0, run[0].text.istitle()
    for place, word in enumerate(run[1:], 1):
        if _PARTICLES.fullmatch(word.text.lower()) or (len(word.text) == 1 and word.text.lower() not in "ai"):
            continue
        if word.is_very_common and not (is_title and word.text.istitle() and word.is_listed):
            break
        is_same_case = word.text.istitle() == is_title or word.text[0].isupper()
        follows_particle = run[0].is_given and place > 1 and _PARTICLES.fullmatch(run[place - 1].text.lower())
        ends_a_surname = follows_particle and not words.is_common(words.folded(word.text))
        if ends_a_surname or (word.is_unusual and (is_same_case or word.is_listed)):
            count = place
        elif count < 2 and ((word.is_listed and is_same_case) or (is_title and word.text.istitle() and not count)):
            is_surname = words.folded(word.text) in words.names().usual or word.text.istitle()
            return place if len(word.text) > 2 and is_surname else count
        else:
            break
    return count


def _capitalised(text: str, all_words: list[_Word], candidates: set[_Word]) -> str:
    """As a model that was trained on newspapers expects names. Every character keeps its place."""
    pieces, done = [], 0
    for word in all_words:
        is_shouted = word.text.isupper() and len(word.text) > 3
        if word in candidates or is_shouted or (word.text.islower() and _is_strange(word)):
            written = word.text.lower() if word.is_ordinary and word not in candidates else word.text.title()
            if len(written) == len(word.text):
                pieces += [text[done : word.start], written]
                done = word.stop
    return "".join(pieces) + text[done:]


def _is_misread(text: str, word: re.Match[str]) -> bool:
    """A model's entity may take in a word such as "and", the s of a possessive, or a part of a code."""
    before, after = text[word.start() - 1 : word.start()], text[word.end() : word.end() + 1]
    if word[0] == "s" and before in ("'", "\u2019"):
        return True
    if before.isdecimal() or after.isdecimal() or after == "@":
        return True
    name = words.folded(word[0])
    if _PARTICLE_BEFORE.search(text, max(0, word.start() - 8), word.start()) and not words.is_common(name):
        return False
    return word[0].islower() and len(name) > 1 and words.is_ordinary(name) and not words.is_listed(name)
