"""Turns any text into LaTeX that pdflatex compiles without a package, and that stays plain text."""

import unicodedata
from itertools import groupby

COMMANDS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''", "‐": "-"}
    | {"…": r"\dots{}", "ß": r"\ss{}", "ı": r"\i{}"}
    | {
        letter: rf"\{name}{{}}"
        for letter, name in zip("æÆœŒ", ("ae", "AE", "oe", "OE"), strict=True)
    }
    | {letter: rf"\{name}{{}}" for letter, name in zip("øØłŁ", "oOlL", strict=True)}
)
MATH = (
    "±pm ∓mp ×times ÷div ·cdot ≥geq ≤leq ≠neq ≈approx ∼sim ≪ll ≫gg ∝propto ∞infty ∈in ∑sum ∏prod "
    "∂partial ∇nabla √surd ℓell →rightarrow ←leftarrow ↔leftrightarrow ↑uparrow ↓downarrow "
    "†dagger ‡ddagger •bullet §S ‖Vert αalpha βbeta γgamma δdelta εvarepsilon ϵepsilon ζzeta ηeta "
    "θtheta ιiota κkappa λlambda μmu µmu νnu ξxi πpi ρrho σsigma ςvarsigma τtau υupsilon φvarphi "
    "ϕphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega"
)
COMMANDS |= {word[0]: f"$\\{word[1:]}$" for word in MATH.split()}
COMMANDS |= {"−": "$-$", "°": r"$^\circ$", "′": "$'$"}
COMMANDS |= dict(zip("οΑΒΕΖΗΙΚΜΝΟΡΤΧ", "oABEZHIKMNOPTX", strict=True))
for script, characters in (("^", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"), ("_", "₀₁₂₃₄₅₆₇₈₉₊₋")):
    COMMANDS |= {
        c: f"${script}{plain}$" for c, plain in zip(characters, "0123456789+-", strict=True)
    }
# By the combining character. The default font encoding has no others.
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308", "`'^~=u.\"", strict=True)
) | dict(zip("\u030a\u030b\u030c\u0323\u0327", "rHvdc", strict=True))


def as_plain_latex(text: str) -> str:
    """Escape text. What pdflatex has no letter for is left to XeTeX and LuaTeX, with a stand-in."""
    pieces: list[str] = []
    for is_known, run in groupby(unicodedata.normalize("NFC", text), lambda c: bool(_known(c))):
        if is_known:
            pieces += map(_known, run)
        else:
            own = "".join(run)
            pieces.append(rf"{{\ifdefined\Umathchar {own}\else {''.join(map(_stand_in, own))}\fi}}")
    return "".join(pieces)


def _known(character: str) -> str:
    """Return the LaTeX for a character, or nothing if the default fonts lack it."""
    if character in COMMANDS:
        return COMMANDS[character]
    if character.isspace() or unicodedata.category(character) in ("Cc", "Cs"):
        return " "
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if not (letter.isascii() and all(mark in ACCENTS for mark in marks)):
        return ""
    if marks:
        return rf"\{ACCENTS[marks[0]]}{{{letter}}}" if len(marks) == 1 else ""
    return COMMANDS.get(letter, letter)


def _stand_in(character: str) -> str:
    """Write a letter without its marks, and anything else by its code point."""
    letters = [c for c in unicodedata.normalize("NFKD", character) if not unicodedata.combining(c)]
    if unicodedata.category(character).startswith("L") and all(map(_known, letters)):
        return "".join(map(_known, letters))
    return rf"{{[}}U+{ord(character):04X}{{]}}\allowbreak{{}}"
