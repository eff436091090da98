"""A few of the cases that `scripts/oracle` runs by the thousand."""

from pathlib import Path

import pytest


@pytest.mark.slow
async def test_random_programs_and_histories_agree_with_the_interpreter(
    client, models, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from oracle.cases import check_all

    seeds = [*range(12), 248, 371, 1111]  # the last ones once disagreed
    disagreements, counts = await check_all(seeds, client, models, tmp_path)
    assert not disagreements, "\n".join(map(str, disagreements))
    assert counts["ended: changed"] and counts["runs"] > 3 * counts["cases"]
