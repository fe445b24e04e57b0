from tracelake.core.recent import Recent


def test_an_entry_in_use_outlasts_newer_ones_that_are_not():
    recent = Recent(4)
    recent.add("used", 0, weight=2)
    for number in range(100):
        recent.add(number, number)
        assert recent.get("used") == 0
    assert [recent.get(number) for number in range(92)] == [None] * 92
