"""Whether texts that look like numbers are codes, whose every digit counts: 007 is not 7, nor 250.10 250.1."""

import re
from collections.abc import Sequence

_PADDED = re.compile(r"0\d+")
_FRACTION = re.compile(r"\d+\.\d*[1-9]0+")
# As ICD-9 has them: 038.9 and 250.10, and beside those V45.1 and E850.
_DIAGNOSIS = re.compile(r"[A-Za-z]\d{2,3}(\.\d{1,4})?|\d{3}(\.\d{1,2})?")
# Padded numbers up to this one are months, days or hours.
_LARGEST_PART_OF_A_DATE = 31
_ZIP_CODE_DIGITS = 5
# With no more different values, padded numbers are never amounts. With the latter, they may be although they repeat.
_FEW_VALUES, _MANY_VALUES = 20, 256


def are_codes(files: Sequence[Sequence[str]], cells: int) -> bool:
    """Each of `files` has the different texts of one file, and together those fill that many `cells`."""
    texts = {text for own in files for text in own}
    if any(map(_PADDED.fullmatch, texts)):
        return any(map(_differ_in_padding, files)) or _are_padded_codes(texts, cells)
    if not all(map(_DIAGNOSIS.fullmatch, texts)):
        return False
    if any(text[0].isalpha() for text in texts):
        return True
    has_padded = any(text.startswith("0") for text in texts)
    is_fixed_point = len({len(text) for text in texts}) == 1
    if has_padded and not is_fixed_point:
        return True
    # People type an amount as both 120.5 and 120.50.
    are_amounts = len(texts) > _FEW_VALUES and 2 * len(texts) > cells
    return not are_amounts and any(map(_differ_in_last_zero, files))


def are_spelled_as_codes(texts: Sequence[str]) -> bool:
    """Of a column of categories. If they are not, its numbers go by their values, and 1.0 is 1."""
    padded = [text for text in texts if re.match(r"0\d", text)]
    if padded and (_differ_in_padding(texts) or not _are_parts_of_dates(texts)):
        return True
    has_letters = any(re.fullmatch(r"[A-Za-z]\d{2,}(\.\d+)?|\d+[Ee]\d+", text) for text in texts)
    return has_letters or _differ_in_last_zero(texts)


def _are_padded_codes(texts: set[str], cells: int) -> bool:
    digits = [text for text in texts if text.isdecimal()]
    if _are_parts_of_dates(digits):
        return False
    if len(digits) < len(texts) and any(re.fullmatch(r"-\d+|\d{4,}[.,]\d+|\d+-", text) for text in texts - {*digits}):
        return any(re.fullmatch(r"\d{5}-\d{4}", text) for text in texts)
    widths = set(map(len, digits))
    if len(widths) > 1 or len(digits) <= _FEW_VALUES:
        return True
    seldom_repeat = 2 * len(digits) > cells
    if 2 * sum(text.startswith("00") for text in digits) > len(digits):
        return not (seldom_repeat or len(digits) > _MANY_VALUES)
    return widths == {_ZIP_CODE_DIGITS} or not seldom_repeat


def _are_parts_of_dates(texts: Sequence[str]) -> bool:
    return all(text.isdecimal() and len(text) <= 2 and int(text) <= _LARGEST_PART_OF_A_DATE for text in texts)


def _differ_in_padding(texts: Sequence[str]) -> bool:
    digits = [text for text in texts if text.isdecimal()]
    return len({text.lstrip("0") for text in digits}) < len(digits)


def _differ_in_last_zero(texts: Sequence[str]) -> bool:
    fractions = [text for text in texts if _FRACTION.fullmatch(text)]
    return not {text.rstrip("0") for text in fractions}.isdisjoint(texts)
