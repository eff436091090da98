import gc

import pytest

from stretto import connect, step


@step
async def young_threshold(text: str) -> int:
    return gc.get_threshold()[0]


@pytest.mark.parametrize(("own", "while_working"), [(2000, 50_000), (1234, 1234)])
async def test_a_worker_collects_less_often_unless_the_program_has_chosen(home, own, while_working):
    before = gc.get_threshold()
    gc.set_threshold(own)
    try:
        async with connect(home=home):
            assert (await young_threshold.run("")).output == while_working
        assert gc.get_threshold() == (own, *before[1:])
    finally:
        gc.set_threshold(*before)
