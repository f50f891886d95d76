from tools.write_gradient_table import PAGE, TABLE, table


def test_the_table_of_operators_is_current():
    assert TABLE.findall(PAGE.read_text()) == [table()], "run python -m tools.write_gradient_table"
