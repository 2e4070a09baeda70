from mmsparse.utils import progress


def run(monkeypatch, count, seconds_each):
    clock = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    seen = []
    for item in progress.track(range(count), "Reading"):
        clock[0] += seconds_each
        seen.append(item)
    assert seen == list(range(count))


def test_long_work_logs_its_time_left(monkeypatch, capsys):
    run(monkeypatch, 3, 40)
    assert capsys.readouterr().err.splitlines() == [
        "Reading: 1/3, 1:20 left",
        "Reading: 2/3, 0:40 left",
        "Reading: 3/3 in 2:00",
    ]


def test_short_work_is_silent(monkeypatch, capsys):
    run(monkeypatch, 5, 0.1)
    run(monkeypatch, 0, 0.1)
    assert capsys.readouterr().err == ""


def test_durations_show_hours_only_when_needed():
    assert progress.format_duration(59.7) == "1:00"
    assert progress.format_duration(3725) == "1:02:05"
