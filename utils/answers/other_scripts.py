"""Parses the option that a reply in a non-Latin script names by its Latin letter."""

import re
import unicodedata

from tellback.utils.answers.options import MENTION, OptionMatcher, mask_for_option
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


def parse_non_latin_choice(text: str, matcher: OptionMatcher, question: str) -> Claim[int]:
    """Returns the option that a non-Latin reply names by letter, or None for the English rules."""
    if text.isascii():
        return None
    text = _mask_option_texts(unicodedata.normalize("NFKC", text), matcher)
    clause_letters = (
        (clause, _find_option_letters(clause, matcher, question))
        for clause in _CLAUSE.findall(_BECAUSE.sub(",", text))
    )
    letters_by_clause = {clause: letters for clause, letters in clause_letters if letters}
    around = " ".join(letters_by_clause) if _LATIN_WORD.search(text) else text
    if not letters_by_clause or _LATIN_WORD.search(around) or not _OTHER_SCRIPT.search(around):
        return None
    if any(len(letters) > 1 for letters in letters_by_clause.values()):
        return UNCLEAR
    if len(letters := set().union(*letters_by_clause.values())) > 1:
        return None
    index = matcher.letters.get(letter := letters.pop())
    if index is None or any(map(_DENIES.search, letters_by_clause)):
        return UNCLEAR
    # As in "B. red", where option B is green.
    glosses = re.findall(rf"(?i){letter}\W{{0,4}}?({MENTION})", text)
    expected = mask_for_option(matcher.texts.index(matcher.texts[index]))
    return index if set(glosses) <= {expected} else UNCLEAR


def _mask_option_texts(text: str, matcher: OptionMatcher) -> str:
    """Replaces each option's text, which may contain a letter or a negation, with its mask."""
    for option in sorted(matcher.texts, key=len, reverse=True):
        if len(option) > 1 or _OTHER_SCRIPT.match(option):
            escaped = re.escape(unicodedata.normalize("NFKC", option))
            # One character is an option only where it is not part of a word.
            edge = r"\w" if len(option) == 1 else rf"[{_LATIN}\d]"
            pattern = f"(?i)(?<!{edge}){escaped}(?!{edge})"
            text = re.sub(pattern, mask_for_option(matcher.texts.index(option)), text)
    return text


def _find_option_letters(clause: str, matcher: OptionMatcher, question: str) -> set[str]:
    """Returns a clause's lone Latin letters, except those in a question's word, like 维生素C."""
    letters = set()
    for match in _LETTER.finditer(clause):
        start, end = match.span()
        pairs = clause[max(0, start - 1) : end], clause[start : end + 1]
        is_in_a_word = any(_OTHER_SCRIPT.search(pair) and pair in question for pair in pairs)
        if not is_in_a_word and (match[0].isupper() or match[0].upper() in matcher.letters):
            letters.add(match[0].upper())
    return letters
