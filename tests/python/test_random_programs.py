from collections import Counter

import pytest

from random_programs import compare

SEEDS_PER_GROUP = 50


@pytest.mark.parametrize("group", range(6))
def test_random_programs_at_random_budgets(group):
    seeds = range(group * SEEDS_PER_GROUP, (group + 1) * SEEDS_PER_GROUP)
    assert Counter(map(compare, seeds))["evicted"] >= 0.6 * SEEDS_PER_GROUP
