"""A text with what was said before it, and what the words around a value call that value."""

import re
from typing import NamedTuple

# The label of what identifies nobody, such as an order number.
HARMLESS = "harmless"
# How many characters before a value are read for its label.
REACH = 200

_NUMBER = r"(?:number|num|no|nr|id)"
# At one place the first that matches counts, so "sort code" and "zip code" come before "code".
_LABELS = {
    "birth_date": r"d\.? ?o\.? ?b|date of birth|birth ?(?:date|day)?|born|b-?day|geb(?:oren|urtsdatum|urtstag)?"
    r"|naissance|née?|nacimiento|naci(?:do|da)?|nací|nascimento|nasci|nascita|nat[oa] il|geboortedatum|urodzenia|född",
    "national_id": r"ssn|ss(?= ?#)|social(?: security| insurance| sec)?|national (?:insurance|id\w*|number)|nino?|ni"
    r"|passport|passeport|pasaporte|passaporto|reisepass\w*|(?:driver'?s?|driving) licen[cs]e|dl|nhs|medicare|medicaid"
    rf"|licen[cs]e {_NUMBER}|tax ?(?:payer )?(?:id|file|number|no|ref\w*)|tfn|tin|itin|utr|sin|ird|ppsn?|aadh?aa?r|pan"
    r"|nric|fin|cpf|rg|dni|nie|nif|curp|rfc(?= ?:)|rut|cuil|c[eé]dula|bsn|burgerservicenummer|pesel|personnummer|cpr"
    r"|f[oø]dselsnummer|hetu|henkil[oö]tunnus|codice fiscale|fiscal code|cf|steuer\w*|\w*versicherungsnummer|ahv|avs"
    r"|\w*ausweis\w*|s[eé]cu(?:rit[eé] sociale)?|nir|insee|cnic|cnp|oib|egn|amka|snils|kimlik|tckn|hkid|nik|bvn|ktp"
    r"|rijksregister\w*|mykad|rrn|(?:identity|id|health|green|residence) card|identity|(?:my|his|her) id"
    r"|(?:personal|citizen|resident|government|state|voter|emirates) (?:id|number|code|registration)"
    rf"|(?:id|identification|insurance|patient|policy|record) {_NUMBER}|mrn",
    "account": r"sort ?code|sort|s/c|a/c|acc(?:oun)?t?s?|acnt|routing|aba|bsb|ifsc|swift|bic|iban|transit|clabe|cbu"
    r"|checking|chequing|savings|bank|konto\w*|kto|blz|bankleitzahl|compte|rib|cuenta|conta|conto|rekening\w*",
    "postcode": r"(?:post(?:al)?|zip) ?code|zip|plz|postleitzahl|cep|cap|cp|code postal|c[oó]digo postal|eircode"
    r"|pincode|postnummer",
    "pin": r"(?:3|three) digits"
    r"|pin(?: code)?|cv[vc]2?|otp|passcode|code (?:u|you) (?:sent|texted)|(?:sec|sms|auth|security"
    "|verification|access|door|gate|2fa|one.time|backup) code",
    "card": r"card|cc|visa|master ?card|amex|debit|credit|\w*karte|carte|tarjeta|cart[aã]o?",
    "phone": r"(?:tele|cell ?)?phone|tel|ph|mob(?:ile)?|cell|landline|fax|call(?:ed|back)?|ring|text me|sms|whats ?app"
    r"|reach(?:ed)? (?:me|him|her|us|at|on)|contact|(?:my|his|her|new|home|work|best) (?:number|num|no)"
    r"|t[eé]l[eé]?f?(?:on[eo]?|phone)\w*|handy\w*|m[oó]vil|celular|cellulare|portable",
    "ip": r"ip(?:v[46])?",
    HARMLESS: r"orders?|ord|invoice|inv|ref(?:erence)?|ticket|case|tracking|track|parcel|package|shipment|consignment"
    r"|awb|waybill|booking|reservation|confirmation|receipt|transaction|txn|rma|po|sku|item|part|product|model|serial"
    r"|s/n|isbn(?:-1[03])?|ean|upc|gtin|barcode|batch|lot|error|err|errno|code|status|exception|version|ver|v|build"
    r"|release|firmware|bios|update[d]?|upgraded?|driver|commit|hash|sha\d*|md5|checksum|timestamp|epoch|request"
    r"|trace|job"
    r"|issue|bug|pid|port|coupon|promo|voucher|flight|total|amount|balance|price|costs?|paid|charged|refund(?:ed)?"
    r"|dhl|ups|usps|fedex|dpd|evri|gls|quote|claim|bestell\w*|rechnung\w*|commande|facture|pedido|factura|ordine",
}
_LABEL = re.compile("|".join(rf"(?<![^\W\d])(?P<{kind}>{words})(?![^\W\d])" for kind, words in _LABELS.items()), re.I)
# All that may stand between a harmless label and its value.
_FILLER = re.compile(
    r"(?:[\s:#=.,\"'(*-]|\b(?:numbers?|num|no|nr|id|code|is|was|are|of|to|it|its|s|says|shows|reads|the|my)\b){0,12}",
    re.I,
)
_SENTENCE_END = re.compile(r"[?!\n]|(?<=[^\W\d]{4})\.\s")
_ASKS = re.compile(r"\?|\b(?:please|pls|need|confirm|provide|verify|send|give|tell|share|enter|what)\b|:\s*\n", re.I)
_LABEL_AFTER = re.compile(r"[ ,]{0,3}(?:\(|(?:is|that'?s|that is|thats) (?:my|the|his|her|our) )", re.I)
_NEAR = 56


class Found(NamedTuple):
    start: int
    stop: int
    kind: str
    # Of a phone number: its country code, and how many digits come before its national number.
    country: int = 0
    prefix: int = 0


class Passage:
    def __init__(self, text: str, before: str = "") -> None:
        """`before` is the previous message of a chat, or the key that the text is the value of."""
        self.text, self._before = text, before[-REACH:] + "\n"
        self._labels: dict[tuple[int, int], frozenset[str]] = {}

    def lead(self, start: int, length: int = REACH) -> str:
        """What comes before that place, with the words of `date_of_birth` apart."""
        lead = self.text[max(0, start - length) : start]
        if start < length:
            lead = (self._before + lead)[-length:]
        return lead.replace("_", " ").replace("\u2019", "'")

    def question(self, start: int) -> str:
        """The line before the one that holds that place, if it asks for something or is a short heading."""
        earlier, _, line = self.lead(start).rpartition("\n")
        if "?" in line:
            return line.rpartition("?")[0][-120:]
        earlier = earlier.rstrip().rpartition("\n")[2]
        is_heading = len(earlier) < 32 and not re.search(r"\d|[:=]\s*\S", earlier)
        return earlier if len(line) < 100 and (is_heading or _ASKS.search(earlier + "\n")) else ""

    def labels(self, start: int, stop: int) -> frozenset[str]:
        """What the value there is called. An answer gets the labels of all that its question asked for."""
        if (start, stop) not in self._labels:
            own = self._label_before(start) or self._label_after(stop)
            asked = (str(match.lastgroup) for match in _LABEL.finditer(self.question(start)))
            self._labels[start, stop] = frozenset([own] if own else asked)
        return self._labels[start, stop]

    def is_harmless(self, start: int, stop: int) -> bool:
        return self.labels(start, stop) == {HARMLESS}

    def _label_before(self, start: int) -> str | None:
        lead = self.lead(start, _NEAR + 24)
        for match in reversed(list(_LABEL.finditer(lead, 1 if len(lead) == _NEAR + 24 else 0))):
            gap = lead[match.end() :]
            if len(gap) > _NEAR or _SENTENCE_END.search(gap):
                break
            if match.lastgroup == HARMLESS:
                # In "passport reference 123" and "bank code 123", it only continues the label before it.
                if _FILLER.fullmatch(gap) and not _continues_a_label(lead, match):
                    return HARMLESS
            elif not re.search(r"\d", gap) or (match.lastgroup == "account" and not re.search(r"[^\W\d]{5}", gap)):
                return match.lastgroup
        return None

    def _label_after(self, stop: int) -> str | None:
        link = _LABEL_AFTER.match(self.text, stop)
        match = link and _LABEL.match(self.text, link.end(), link.end() + 40)
        return match.lastgroup if match else None


def _continues_a_label(lead: str, match: re.Match[str]) -> bool:
    if match[0].lower() not in ("code", "ref", "reference", "serial"):
        return False
    return any(one.end() == match.start() - 1 and one.lastgroup != HARMLESS for one in _LABEL.finditer(lead))
