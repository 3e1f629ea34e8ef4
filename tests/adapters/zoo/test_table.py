from tests.adapters.zoo.table import PAGE, page


def test_the_table_of_models_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `python -m tests.adapters.zoo.table`"
