"""Postal addresses and postcodes. Each line of an address is found by itself, so that it comes back by itself."""

import itertools
import re
from collections.abc import Iterator

from splitfl.privacy.masking import numbers, words
from splitfl.privacy.masking.passage import Found, Passage

_WORD = r"[^\W\d_][^\W\d_]{0,24}+(?:['\u2019-][^\W\d_]{1,24}+){0,3}\.?"
_HOUSE = r"\d{1,5}(?: ?[a-z]\b)?(?:[/-]\d{1,4}[a-z]?)?(?![\d:%]|[.,]\d)"
_START = r"(?<![\w$€£.:/-])"
_STREETS = "street|st|road|rd|avenue|ave|av|boulevard|blvd|lane|ln|crescent|cres|terrace|highway|hwy|parkway|pkwy|mews"
# These are ordinary words too.
_PLACES = (
    "drive|dr|way|close|court|ct|place|pl|square|sq|gardens|gdns|grove|hill|park|row|walk|circle|cir|trail|parade|view"
    "|green|rise|quay|wharf|heights|loop|plaza|alley|ridge|crossing|meadows?|fields?|vale|gate|broadway|esplanade|pike"
    "|cottages|house|estate|villas|nagar|marg|colony|circuit|tce|ter|terr|cl|chowk|layout|enclave|path|passage"
    "|springs?|creek|manor|landing|hollow|glen|cove|bend|valley|village|mount|hills|causeway|turnpike|expressway"
    "|freeway|approach|bank|end|chase|croft|mead|gdn|pde|trl|wynd|brae"
)
_UNITS = (
    r"(?:flat|apt|apartment|unit|suite|ste|floor|block|blk|plot|house|building|room|sector|piso|apto|app?t|appartamento"
    r"|piano|puerta|studio|level|villa|lot|phase|district|tower|wing|barangay|brgy|h\.? ?no)"
)
_UNIT = rf"(?:{_UNITS}(?![a-z])\.? ?(?:no\.? ?)?#?|#)(?:\d{{1,5}}[a-z]?(?:[/-]\d{{1,4}})?|[a-z]\d{{0,4}})\b"
_ENGLISH = re.compile(
    rf"{_START}{_HOUSE},? (?P<name>(?:(?:{_WORD}|\d{{1,3}}(?:st|nd|rd|th)) ){{1,4}}?)"
    rf"(?:(?P<street>{_STREETS})|{_PLACES})\b(?: (?:{_STREETS}|{_PLACES})\b)?(?: (?:[ns][ew]?|[ew]|north|south|east"
    rf"|west)\b(?!'))?",
    re.I,
)
_BEFORE_NAME = (
    r"rue|avenue|av|avda|avenida|boulevard|bd|chemin|impasse|all[ée]e|quai|calle|c/|carrer|carrera|paseo|plaza|camino"
    r"|rua|travessa|alameda|pra[cç]a|viale|piazza|corso|vicolo|strada|ul|ulica|aleja|al(?=\.)|pl(?=\.)|plac"
    r"|osiedle|jalan|jl|estrada|rodovia|largo|contrada|borgo|ronda|pasaje|glorieta|calzada|cra|r(?=\.)|jr(?=\.)"
    r"|jir[oó]n|lorong"
)
_ENDINGS = (
    r"stra(?:ss|ß)e|str|weg|gasse|platz|allee|damm|ufer|straat|laan|gracht|plein|kade|singel|dijk|gatan|v[aä]gen"
    r"|gade|vej"
    r"|veien|gata|katu|utca"
)
_PARTICLES = r"(?:(?:de|du|des|del|della|dei|da|do|dos|das|la|le|los|las|di) |[ld]['\u2019])"
_CONTINENTAL = re.compile(
    rf"{_START}(?:{_HOUSE}(?: bis| ter)?,? (?:{_BEFORE_NAME}|place|route|cours)\.? (?:{_PARTICLES}{{1,2}}{_WORD}"
    rf"(?: {_PARTICLES}{_WORD})?|(?<=rue ){_WORD}|(?-i:[A-ZÉ]){_WORD})(?: (?-i:[A-ZÉ]){_WORD}){{0,2}}"
    rf"|(?:{_BEFORE_NAME}|(?P<via>via))\.? (?P<name>(?:{_WORD},? ){{1,5}})(?:n[oº°]?\.? ?|#)?{_HOUSE}"
    rf"|(?:(?:[^\W\d_]{{2,24}}+-){{1,3}}|[^\W\d_]{{2,24}}+ (?=stra|str\b|weg|allee|platz|gasse)"
    rf"|[^\W\d_]{{0,24}}?(?<=[^\W\d_]{{3}}))"
    rf"(?:{_ENDINGS})\.? ?{_HOUSE}"
    rf"|(?:p\.? ?o\.? ?box|postfach|postbus|apartado) \d{{1,6}})",
    re.I,
)
# What follows these is an address in any layout, if it has a number.
_LABEL = re.compile(
    r"(?<!mail )(?<!ip )(?<!mac )(?<!web )\b(?:add?ress?e?|addr|addy|anschrift|direcci[oó]n|endere[cç]o|indirizzo"
    r"|adres)\b"
    r"(?: on file| is| was| to| should be| now|:|=|-| ){0,4}"
    r"|\b(?:liv(?:e|es|ing)|resid(?:e|es|ing)|staying|based|located) (?:at|on) "
    r"|\b(?:vivo en|moro (?:na|no|em)|j'?habite (?:au|à)|wohne in|bor på|woon op|abito in) "
    r"|\b(?:moved?|moving|ship(?:ped)?|deliver(?:ed)?|post(?:ed)?|sen[dt]) (?:it |them |this )?to:? ",
    re.I,
)
_ASKED = re.compile(
    r"(?<!mail )(?<!ip )\b(?:add?ress?|addy|street)\b|where (?:do you|should|shall|to|are (?:you|we))", re.I
)
_ANSWER = re.compile(r"(?:(?:sure|yes|yeah|yep|ok|its|it's|it is|thats|that's)[ ,.:]{1,2}){0,3}", re.I)
_TOKEN = re.compile(
    r"(?P<gap>[ ,]{0,3}(?:\r?\n *)?|\. | - )(?P<token>#?[^\W_]{1,30}+(?:['\u2019/-][^\W_]{1,24}+){0,3})"
)
_UNIT_BEFORE = re.compile(rf"(?<!\w)(?:{_UNIT}[ ,/]{{1,2}}|{_UNITS}\.? )$", re.I)
_UNIT_AT, _UNIT_ACROSS = re.compile(_UNIT, re.I), re.compile(rf"(?<!\w){_UNIT}", re.I)
_STATES = (
    "A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]|N[CDEHJMVY]|O[HKR]|PA|RI|S[CD]|T[NX]|UT|V[AT]|W[AIVY]"
)
# Those of Britain, Canada, Ireland, the USA and Australia, which need no label.
_POSTCODE = re.compile(
    r"(?<![\w#-])(?:[a-pr-uwyz][a-hk-y]?\d[a-z\d]? ?\d(?!st|nd|rd|th|gb|hr|lb|ft)[abd-hjlnp-uw-z]{2}"
    r"|[abceghj-nprstvxy]\d[a-z] ?\d[a-z]\d|[acdefhknprtvwxy]\d\d (?=[a-z].{0,2}\d)[\dacdefhknprtvwxy]{4}"
    rf"|(?<=[a-z,] )(?:{_STATES})(?<!id|or|ok)(?<!(?-i:in|me|hi|oh)),? \d{{5}}(?:-\d{{4}})?"
    r"|(?:nsw|vic|qld|tas|(?-i:ACT)) \d{4})(?![\w-])",
    re.I,
)
# And the rest, which count within an address or after a label.
_ANY_POSTCODE = re.compile(
    r"(?<![\w.,-])(?:\d{4} ?(?!is|in|to|on|at|so|or|if|it|my|as|no)[a-z]{2}|\d{2,5}-\d{3,4}|\d{3} \d{2,3}|\d{4,6}"
    r"|[a-z]{1,2}\d[a-z\d]? ?\d[a-z]{2}|[a-z]\d\d ?[a-z\d]{4})(?![\w-]|[./]\d)",
    re.I,
)
_UP_TO_POSTCODE = re.compile(
    rf"{_START}(?P<house>{_HOUSE}),? (?P<name>(?:{_WORD}(?:,? |-)){{2,7}})"
    r"(?P<code>\d{4,6}|[a-z]{1,2}\d[a-z\d]? ?\d[a-z][a-z\d])\b",
    re.I,
)
# A house in a street of any name, two parts such as "house 23 sector 15", and a street without a house.
_NUMBERED = re.compile(rf"{_START}(?P<house>{_HOUSE}),? (?=(?P<name>{_WORD}(?: {_WORD}){{0,3}}))", re.I)
_TWO_UNITS = re.compile(rf"(?<!\w){_UNIT}[ ,]{{1,2}}(?:{_UNIT}|(?:street|road|st|lane) \d{{1,3}}[a-z]?\b)", re.I)
_UNNUMBERED = re.compile(
    rf"(?:\b(?:at|on|off)|,) (?P<all>(?P<name>{_WORD}(?: {_WORD})?) (?:street|road|avenue|lane|crescent|rd|ave|blvd)\b"
    rf"|(?:rue|calle|rua|avenida|piazza|jalan) {_PARTICLES}{{0,2}}{_WORD})",
    re.I,
)
_AT_BEFORE, _LIST_BEFORE = (
    re.compile(r"\b(?:at|@) $", re.I),
    re.compile(r"(?:[\n,;:\d]|\b(?:to|from|is|its|not)) ?$", re.I),
)
# Such as "2200 w belmont", and a flat by itself.
_ON_A_GRID = re.compile(
    rf"{_START}\d{{3,5}} (?:[ns][ew]?|[ew]|north|south|east|west)\.? (?P<name>{_WORD}|\d{{1,3}}(?:st|nd|rd|th))"
    rf"(?: (?:{_STREETS}|{_PLACES})\b)?",
    re.I,
)
_PLACE_ALONE = re.compile(
    r"(?:, (?P<county>co\.?|county)|\b(?:post|ship|deliver)(?: it)? to|\blive in) (?P<name>[^\W\d_]{4,24}+)", re.I
)
# After a street or a town: a second number, as in "tampines st 11", or a province.
_MORE = re.compile(r" \d{1,3}(?= #|,)| \([a-z]{2}\)| / [a-z]{2}\b", re.I)
# A floor with its number first, as in "2nd floor", "3. OG" and "3º izq".
_FLOOR = re.compile(
    r"\d{1,2}(?:(?:st|nd|rd|th|er|[eè]me|e|[ºª°.])? ?(?:floor|fl|[ée]tage|og|stock|piso|andar|piano)\b"
    r"|\.?[ºª](?: ?(?:izq(?:da|uierda)?|dcha|derecha|esq|dto|[a-d]|\d[ºª])\b)?)",
    re.I,
)
_FLAT = re.compile(r"\b(?:apt|apartment|flat)\.? ?#?\d{1,4}[a-z]?(?:/\d{1,3})?\b(?![%.,]\d|%)(?= ?(?:[,\n\d]|$))", re.I)
# A street of any name with its house, a postcode and a town, as in much of Europe.
_STREET_FIRST = re.compile(
    rf"(?<![\w'-])(?P<name>{_WORD}(?: {_WORD}){{0,2}}) (?P<house>{_HOUSE})[,\n] ?\d{{4,5}} (?P<town>{_WORD})", re.I
)
_LINE_BEFORE = re.compile(rf"(?<![\w'])(?:the )?{_WORD}(?: {_WORD})?[ ,]{{1,2}}$", re.I)
_DIRECTIONS = ("n", "s", "e", "w", "north", "south", "east", "west")
_NO_STREET = frozenset(
    """a an the to of in on at for and or my your our is are was by per this that more other different with from it
    minute minutes min mins hour hours hr day days week weeks month months year years mile miles km times gb tb mb am pm
    star people items usb hard flash ish oclock o'clock each percent euros dollars pounds quid bucks
    mbps gbps kbps ghz mhz hz fps rpm kwh kg lbs psi psu""".split()  # noqa: SIM905
)
_LINE_END = re.compile(r" ?(?:[,\n]|$)")
_NEXT_TOPICS = ("order", "ref", "zip", "since", "until", "phone", "tel", "call", "dob", "born", "but", "please")
_LONGEST_TAIL = 10


def addresses(passage: Passage) -> Iterator[Found]:
    text = passage.text
    streets = itertools.chain(_streets(text), _labelled(passage), _before_postcodes(passage), _unmarked(passage))
    for start, stop in streets:
        if unit := _UNIT_BEFORE.search(text, max(0, start - 24), start):
            start = unit.start()
        for line in re.finditer(r"[^\s,](?:[^,\n]*[^\s,.])?", text[start : _end(text, stop)]):
            yield Found(start + line.start(), start + line.end(), "address")
    for match in _POSTCODE.finditer(text):
        if not passage.is_harmless(*match.span()):
            yield from _towns_before(text, match.start())
            yield Found(*match.span(), "address")
    for match in _ANY_POSTCODE.finditer(text):
        if "postcode" in passage.labels(*match.span()):
            yield Found(*match.span(), "address")


def _streets(text: str) -> Iterator[tuple[int, int]]:
    for match in _ENGLISH.finditer(text):
        name = match["name"].split()
        is_capitalised = match["name"].istitle() and not match[0].rpartition(" ")[2].islower()
        if name[0] == "The" and is_capitalised:
            name = name[1:]
        if not _NO_STREET.isdisjoint(map(str.lower, name)):
            continue
        is_plain = any(words.is_very_common(word.lower()) for word in name)
        if match["street"] or is_capitalised or not is_plain or _end(text, match.end()) > match.end():
            yield match.span()
    for match in _CONTINENTAL.finditer(text):
        name = [words.folded(word.strip(",.")) for word in (match["name"] or "").split()]
        if _NO_STREET.isdisjoint(name) and not (match["via"] and all(map(words.is_ordinary, name))):
            yield match.span()


def _is_plain(word: str) -> bool:
    return (len(word) > 2 and words.is_very_common(word.lower())) or word.lower() in _NO_STREET - {"am"}


def _towns_before(text: str, start: int) -> Iterator[Found]:
    """The lines that lead up to a postcode, as in "Rose Cottage, Ludlow"."""
    for number in range(3):
        if not (line := _LINE_BEFORE.search(text, max(0, start - 48), start)):
            return
        value = line[0].rstrip(" ,")
        last = re.search(r"\S+$", value)
        if not last or (number and "," not in line[0]):
            return
        name = words.folded(last[0])
        if not (words.is_proper(name) or re.fullmatch(f"{_STREETS}|{_PLACES}|cottage|farm|lodge", name)):
            return
        first = words.folded(value.removeprefix("the ").split()[0])
        start = line.start() + (last.start() if words.is_very_common(first) or first in _NO_STREET else 0)
        yield Found(start, line.start() + len(value), "address")


def _unmarked(passage: Passage) -> Iterator[tuple[int, int]]:
    """Addresses that lack the word for a street, or the house."""
    text = passage.text
    yield from (match.span() for match in _TWO_UNITS.finditer(text))
    yield from (match.span() for match in _FLAT.finditer(text))
    for match in _PLACE_ALONE.finditer(text):
        name = words.folded(match["name"])
        is_town = not words.is_known(name) and not words.is_mistyped(name)
        if is_town or (match["county"] and words.is_proper(name)):
            yield match.start("county" if match["county"] else "name"), match.end()
    for match in _ON_A_GRID.finditer(text):
        word = words.folded(match["name"])
        if word not in _NO_STREET and (not words.is_very_common(word) or word == "main"):
            yield match.span()
    for match in _STREET_FIRST.finditer(text):
        if words.is_proper(words.folded(match["town"].rstrip("."))) and not passage.labels(*match.span("house")):
            plain = [one.end() + 1 for one in re.finditer(r"\S+", match["name"]) if _is_plain(one[0])]
            yield match.start() + max(plain, default=0), match.end()
    for match in _UNNUMBERED.finditer(text):
        parts = words.folded(match["name"] or "").split()
        if _NO_STREET.isdisjoint(parts) and not any(map(words.is_very_common, parts)):
            yield match.span("all")
    yield from _numbered_streets(passage)


def _numbered_streets(passage: Passage) -> Iterator[tuple[int, int]]:
    """A house number and a name, with no word such as "street" after them."""
    text = passage.text
    for match in _NUMBERED.finditer(text):
        name: list[tuple[str, int]] = []
        for word in re.finditer(r"[^ .]+", match["name"]):
            folded = words.folded(word[0])
            is_unit = _UNIT_AT.match(text, match.end() + word.start())
            if is_unit or folded in _NO_STREET or (words.is_very_common(folded) and folded not in _DIRECTIONS):
                break
            name.append((folded, match.end() + word.end()))
        if not name:
            continue
        lead, proper = passage.lead(match.start(), 8), [one for one in name if words.is_proper(one[0])]
        has_tail = _UNIT_AT.match(text, name[-1][1] + 1) and not text.startswith("#", name[-1][1] + 1)
        is_listed = _LIST_BEFORE.search(lead) and sum(not words.is_ordinary(word) for word, _ in proper) > 1
        is_place = _AT_BEFORE.search(lead) and proper[:1] == name[:1] and len(name[0][0]) > 3
        if len(name) > 1 and name[0][0] in _DIRECTIONS and (_AT_BEFORE.search(lead) or _LIST_BEFORE.search(lead)):
            stop = name[1][1]
        elif re.fullmatch(r"\d{3,5} [nsew]", match["house"], re.I) and _AT_BEFORE.search(lead):
            stop = name[0][1]
        elif has_tail:
            stop = name[-1][1]
        elif is_listed or is_place or (proper == name and lead.endswith(", ") and _LINE_END.match(text, name[-1][1])):
            stop = proper[-1][1]
        else:
            continue
        if not numbers.is_look_alike(passage, *match.span("house")):
            yield match.start(), stop


def _before_postcodes(passage: Passage) -> Iterator[tuple[int, int]]:
    """A house and a few words are an address if a postcode follows them, whatever the street is called."""
    for match in _UP_TO_POSTCODE.finditer(passage.text):
        name = re.findall(r"[^\W\d_]+", words.folded(match["name"]))
        if not _NO_STREET.isdisjoint(name) or numbers.is_look_alike(passage, *match.span("house")):
            continue
        is_named = (
            "," in match["name"] and not all(map(words.is_ordinary, name)) and not passage.labels(*match.span("code"))
        )
        if is_named or _POSTCODE.match(passage.text, match.start("code")):
            yield match.span()


def _labelled(passage: Passage) -> Iterator[tuple[int, int]]:
    text = passage.text
    starts = [label.end() for label in _LABEL.finditer(text)]
    for line in re.finditer(r"^[ \t]*(?:\w{1,12}: )?", text, re.M):
        if _ASKED.search(passage.question(line.end())) and (opening := _ANSWER.match(text, line.end())):
            starts.append(opening.end())
    for start in starts:
        tokens, place = list[re.Match[str]](), start
        while len(tokens) < 6 and (match := _TOKEN.match(text, place)):
            word = words.folded(match["token"])
            has_both = len({one["token"][0].isdecimal() for one in tokens}) == 2
            is_plain = words.is_very_common(word) and match["token"].islower() and len(word) > 2
            if word in _NO_STREET or (has_both and (is_plain or match["gap"] != " ")):
                break
            tokens.append(match)
            place = match.end()
        values = [one["token"] for one in tokens]
        houses = [one for one in tokens if re.fullmatch(_HOUSE, one["token"], re.I)]
        named = [one for one in values if one.replace("-", "").isalpha() and len(one) > 2]
        if not (houses and named) or text.startswith(("@", ":"), place) or re.match(r"\.\w", text[place : place + 2]):
            continue
        is_named = any(not one.islower() or not words.is_ordinary(words.folded(one)) for one in named)
        is_house = not numbers.is_look_alike(passage, *houses[0].span("token"))
        if is_house and (is_named or houses[0] is tokens[0]):
            yield tokens[0].start("token"), place


def _ends_an_address(word: str) -> bool:
    """Not the words that are the codes of states too."""
    return word in _NEXT_TOPICS or word.endswith("code") or (word in _NO_STREET and word not in ("in", "or", "on"))


def _is_last_line(text: str, word: str, stop: int) -> bool:
    """A town that is an ordinary word too counts before a comma, the text's end or a state."""
    if len(word) == 2:
        return bool(re.fullmatch(_STATES, word.upper())) and not words.is_common(word) and word not in ("id", "ok")
    is_inflected = word.endswith(("ed", "ly"))
    return bool(_LINE_END.match(text, stop)) and len(word) > 3 and not (words.is_common(word) or is_inflected)


def _end(text: str, stop: int) -> int:
    """Past the flat, the town, the state and the postcode that follow a street."""
    if unit := _UNIT_ACROSS.search(text, max(0, stop - 16), stop + 8):
        stop = max(stop, unit.end()) if unit.start() < stop else stop
    place, doubtful = stop, 0
    for _ in range(_LONGEST_TAIL):
        if not doubtful and (more := _MORE.match(text, place)):
            place = stop = more.end()
        if not (match := _TOKEN.match(text, place)):
            break
        start, token, word = match.start("token"), match["token"], words.folded(match["token"])
        if match["gap"] == ". " and not re.search(r"\b\w{2,4}$", text[max(0, place - 5) : place]):
            break
        parts = (part.match(text, start) for part in (_POSTCODE, _ANY_POSTCODE, _UNIT_AT, _FLOOR))
        if code := next(filter(None, parts), None):
            place = stop = code.end()
            doubtful = 0
            continue
        if not word.replace("-", "").replace("'", "").isalpha() or text.startswith((":", "@"), match.end()):
            break
        is_new_sentence = match["gap"] == ". " or "\n" in match["gap"]
        is_proper = token[0].isupper() and not words.is_very_common(word) and not is_new_sentence and len(word) > 1
        is_proper |= not is_new_sentence and not doubtful and _is_last_line(text, word, match.end())
        if is_proper or (words.is_proper(word) and len(word) > 2 and "'" not in word and not is_new_sentence):
            if doubtful > 1:
                break
            stop, doubtful = match.end(), 0
        elif doubtful == 3 or _ends_an_address(word):
            break
        else:
            doubtful += 1  # A town such as "new york" counts once a postcode follows it.
        place = match.end()
    return stop
