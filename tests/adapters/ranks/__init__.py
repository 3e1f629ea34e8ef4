import pytest

pytest.register_assert_rewrite("tests.adapters.ranks.runs")
