from docs.support_table import PAGE, page


def test_the_support_table_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "In tests/, run: python -m docs.support_table"
