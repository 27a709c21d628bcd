"""The option that a reply in Chinese, Russian or another script names by its Latin letter."""

import re
import unicodedata

from tellback.utils.answers.options import MENTION, Offer, mention
from tellback.utils.answers.precedence import UNCLEAR, Claim

# One Greek letter alone is a symbol of mathematics.
_OTHER_SCRIPT = re.compile(r"[\u0370-\u03ff]{2}|[^\W\d_\x00-\u03ff\u1e00-\u1eff]")
_LATIN = r"A-Za-z\xc0-\u024f"
_LATIN_WORD = re.compile(f"[{_LATIN}]{{2}}")
_LETTER = re.compile(rf"(?<![{_LATIN}\d°])[A-Za-z](?![{_LATIN}\d])")
_CLAUSE = re.compile(r"[^\n.,;!?\u060c\u061f\u0964]+[?\u061f]?")
_BECAUSE = re.compile("因为|因為|由于|потому что")
# Words that deny or doubt, in Chinese, Japanese, Korean, Russian, Greek, Arabic, Hebrew and Hindi.
_DENIES = re.compile(
    r"[不没沒未非错錯误誤?\u061f]|排除|除了|无法|無法|是否|如果|ない|ません|間違|以外|아니|아닙|아닌|않|없|틀"
    r"|\b(?:не|нет|ни|кроме|если|не(?:вер|прав)\w+|δεν|όχι|ليس\w*|لا|غير|خطأ|לא)\b|नहीं|गलत|ไม่",
    re.IGNORECASE,
)


def letter_in_another_script(text: str, offer: Offer, question: str) -> Claim[int]:
    """None leaves the reply to the rules for English, which also read bare and boxed letters."""
    if text.isascii():
        return None
    text = _masked(unicodedata.normalize("NFKC", text), offer)
    found = (
        (clause, _letters(clause, offer, question))
        for clause in _CLAUSE.findall(_BECAUSE.sub(",", text))
    )
    naming = {clause: letters for clause, letters in found if letters}
    around = " ".join(naming) if _LATIN_WORD.search(text) else text
    if not naming or _LATIN_WORD.search(around) or not _OTHER_SCRIPT.search(around):
        return None
    if any(len(letters) > 1 for letters in naming.values()):
        return UNCLEAR
    if len(letters := set().union(*naming.values())) > 1:
        return None
    index = offer.letters.get(letter := letters.pop())
    if index is None or any(map(_DENIES.search, naming)):
        return UNCLEAR
    # As in "B. red", where option B is green.
    glosses = re.findall(rf"(?i){letter}\W{{0,4}}?({MENTION})", text)
    return index if set(glosses) <= {mention(offer.texts.index(offer.texts[index]))} else UNCLEAR


def _masked(text: str, offer: Offer) -> str:
    """An option's own words may hold a letter or a denial, so each becomes one character."""
    for option in sorted(offer.texts, key=len, reverse=True):
        if len(option) > 1 or _OTHER_SCRIPT.match(option):
            spelt = re.escape(unicodedata.normalize("NFKC", option))
            # One character is an option only where it is not part of a word.
            edge = r"\w" if len(option) == 1 else rf"[{_LATIN}\d]"
            pattern = f"(?i)(?<!{edge}){spelt}(?!{edge})"
            text = re.sub(pattern, mention(offer.texts.index(option)), text)
    return text


def _letters(clause: str, offer: Offer, question: str) -> set[str]:
    """A letter that stands as it does in the question, as in 维生素C, is part of a word."""
    letters = set()
    for found in _LETTER.finditer(clause):
        start, end = found.span()
        pairs = clause[max(0, start - 1) : end], clause[start : end + 1]
        is_in_a_word = any(_OTHER_SCRIPT.search(pair) and pair in question for pair in pairs)
        if not is_in_a_word and (found[0].isupper() or found[0].upper() in offer.letters):
            letters.add(found[0].upper())
    return letters
