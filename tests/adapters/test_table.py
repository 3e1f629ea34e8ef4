from tests.adapters.table import PAGE, page


def test_the_lists_of_pipelines_and_models_are_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `python -m tests.adapters.table`"
