"""Finds fonts for the characters in users' labels that matplotlib's own font lacks."""

from contextlib import suppress

FONT = "DejaVu Sans"
"""Matplotlib ships it, so a figure is the same on every machine."""


def fonts_for(text: str) -> tuple[list[str], str]:
    """The installed families that the text needs beside `FONT`, and the characters none has."""
    from matplotlib.font_manager import findfont, fontManager

    lacking = _lacking(findfont(FONT), "".join(dict.fromkeys(filter(str.isprintable, text))))
    # Last Resort has a box for every character. TrueType goes first, as a PDF embeds it best.
    upright = [f for f in fontManager.ttflist if f.style == "normal" and "Last Res" not in f.name]
    upright.sort(key=lambda f: (f.fname.endswith(".otf"), f.weight != 400, f.name, f.fname))
    families = []
    for font in upright:
        if lacking and (left := _lacking(font.fname, lacking)) != lacking:
            families.append(font.name)
            lacking = left
    return families, lacking


def _lacking(path: str, characters: str) -> str:
    from matplotlib.ft2font import FT2Font

    # Matplotlib's list is a cache, and may name a font that is gone.
    with suppress(OSError, RuntimeError):
        font = FT2Font(path)
        return "".join(each for each in characters if not font.get_char_index(ord(each)))
    return characters
