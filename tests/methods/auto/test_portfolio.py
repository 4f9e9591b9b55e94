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


def test_for_tags_and_numbers_a_short_network_needs_a_clearly_better_probe():
    def leads(short_error, whole_error):
        short = predicted_log_error(SHORT, short_error, epochs=40, pictures=660, has_classes=False)
        return short < predicted_log_error(WHOLE, whole_error, epochs=12, pictures=660, has_classes=False)

    assert not leads(0.426, 0.461)  # the grades of solar cells
    assert leads(0.201, 0.314)  # the digit that a hand shows
