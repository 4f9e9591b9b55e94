import pytest

from netcarve.text_files import decode_text

TABLES = ["file,label\n1.png,niño\n2.png,año\n", "f,l\na.png,œuf\nb.png,€5\n", "a.png;Größe\nb.png;Maß\n", "a.png,ø\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_tables_keep_their_letters_and_a_guess_is_reported(encoding):
    for table in TABLES:
        assert decode_text(table.encode(encoding)) == (table, encoding == "cp1252")


def test_a_stray_byte_does_not_turn_the_byte_order_mark_into_text():
    assert decode_text("arch\n".encode("utf-8-sig") + b"\xe9") == ("arch\né", True)
