"""What the stored runs of tests/release cannot show of the conversions, since none of them has a time budget."""

from netcarve.storage import format1


def test_a_fine_tuning_under_a_time_budget_keeps_the_start_of_its_schedule():
    winner = {"architecture": {}, "training": {"optimizer": {"param_groups": []}}}
    old = {"method": {"probes": [], "winner": winner, "began": 0.12}, "budget": {}, "warnings": []}
    assert format1.run_state(old)["pipeline"]["final_start"] == 0.12
