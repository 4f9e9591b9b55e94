"""Decodes text files as editors, shells and spreadsheets save them."""

import codecs


def decode_text(content: bytes) -> tuple[str, bool]:
    """Return the text, and whether its encoding is a guess: what is not Unicode is read as Excel's Windows-1252."""
    # No detector is used, since charset-normalizer and chardet both misread short tables without a warning.
    if content.startswith(codecs.BOM_UTF32_LE):
        return content.decode("utf-32", "replace"), False
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace"), False
    if content[:80].count(0) > len(content[:80]) / 10:  # UTF-16 has a zero in every comma, digit and Latin letter
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le", "replace"), False
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        return content.decode("utf-8"), False
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace"), True
