"""`privacy.mask`: identifiers become stand-ins before a text is tokenised, and come back in what the model writes."""

# In the head's folder: the table of stand-ins, and a copy of the owner's terms.
TABLE, TERMS = "mask/stand-ins.jsonl", "mask/terms.txt"
# The kinds of identifier, and what people call them.
KINDS = {
    "email": "e-mail addresses",
    "phone": "phone numbers",
    "card": "card numbers",
    "iban": "IBANs",
    "account": "account numbers",
    "national_id": "national ids",
    "address": "addresses",
    "birth_date": "dates of birth",
    "ip": "IP addresses",
    "password": "passwords",
    "token": "access tokens",
    "name": "people's names",
    "term": "listed terms",
}
# In a tally: what looks like an identifier and was not masked, and the texts in which more than a value's form decided.
LEFT, JUDGED = "left", "judged"
# How many characters on each side of a short stand-in tell whether it is meant as one.
CONTEXT = 32
