from netcarve.methods.auto.candidate import Candidate
from netcarve.methods.auto.portfolio import predicted_log_error

WHOLE = Candidate("backbone", 224)
SHORT = Candidate("backbone", 96, end="stage3")


def test_a_short_network_with_a_slightly_worse_probe_wins_only_with_many_pictures():
    def leads(pictures):
        short = predicted_log_error(SHORT, probe_error=0.334, epochs=150, pictures=pictures)
        return short < predicted_log_error(WHOLE, probe_error=0.310, epochs=33, pictures=pictures)

    assert leads(2000)
    assert not leads(80)
