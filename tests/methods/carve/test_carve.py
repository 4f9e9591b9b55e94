import pytest

from netcarve.limits import Limits
from netcarve.methods.carve.prior import capacity
from netcarve.models import elastic
from netcarve.models.elastic import scaling
from netcarve.models.space import Shapes


@pytest.mark.parametrize(
    "starved",
    [  # each fills the limit, and trained to a loss at least 5% above the centre's on held-out pictures
        {"stage1.width": 8, "stage1.depth": 0, "stage2.block": "residual", "stage2.depth": 3}
        | {"stage3.width": 64, "stage3.depth": 3},
        {"stem.width": 8, "stage1.depth": 0, "stage2.width": 40, "stage2.depth": 1, "stage3.depth": 3},
    ],
)
def test_a_network_that_starves_its_first_stage_has_less_capacity_than_the_centre(starved):
    task = Shapes((1, 28, 28), 10)
    centre = scaling.reference(task, Limits(6_000_000))
    assert elastic.cost(centre | starved, *task).macs == pytest.approx(elastic.cost(centre, *task).macs, rel=0.02)
    assert (
        capacity(centre | starved, elastic.layout(centre | starved, *task))
        < capacity(centre, elastic.layout(centre, *task)) - 0.05
    )
