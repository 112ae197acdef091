from packing.reports.summaries import format_duration


def test_a_short_run_is_not_timed_in_hours():
    assert format_duration(0.00029, 0.00042) == "1 to 1.5 seconds"
    assert format_duration(0.25, 0.5) == "15 to 30 minutes"
    assert format_duration(0.8, 1200) == "0.8 to 1,200 hours"
