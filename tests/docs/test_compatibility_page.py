from docs.compatibility_page import PAGE, page

from weightcast.exporters.serving.cells import cell
from weightcast.exporters.serving.table import K_EXAONE, KINDS, LIMITS, RUN


def test_the_compatibility_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "In tests/, run: python -m docs.compatibility_page"


def test_the_table_names_only_known_kinds_and_marks_only_cells_that_load():
    assert {kind for limit in LIMITS for kind in limit.kinds} <= {*KINDS, K_EXAONE}
    for engine, schemes in RUN.items():
        for scheme, kinds in schemes.items():
            assert all(kind in KINDS and cell(engine, scheme, [kind]).layouts for kind in kinds), (engine, scheme)
