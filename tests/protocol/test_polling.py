from types import SimpleNamespace

import pytest

from gpupool.protocol import channel


@pytest.fixture
def count_polls(monkeypatch):
    """Waits for a message that comes after `gap` pretend seconds, and says how often it looked without sleeping."""
    clock = SimpleNamespace(now=100.0, due=0.0, polls=0, turn=1e-5)
    monkeypatch.setattr(channel, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def poll(timeout):
        clock.polls += not timeout
        clock.now = clock.due if timeout else clock.now + clock.turn
        return [(3, 1)] if clock.now >= clock.due else []

    def count_polls(gap, turn=1e-5, **options):
        clock.due, clock.polls, clock.turn = clock.now + gap, 0, turn
        assert poller.wait(-1, **options) == [(3, 1)]
        return clock.polls

    poller = channel.Poller(poll)
    return count_polls


def test_it_polls_only_while_messages_come_close_together(count_polls):
    assert [count_polls(0.005) for _ in range(20)] == [0] * 20
    assert [count_polls(0.0002) for _ in range(20)][-1] > 0
    assert count_polls(0.0002, is_worthwhile=False) == 0
    assert 0 < count_polls(60) <= 51
    assert count_polls(0.0002) == 0


def test_it_rests_for_ever_longer_while_other_work_takes_its_core(count_polls):
    assert [count_polls(0.0002) for _ in range(20)][-1] > 0
    polls = [count_polls(0.0002, turn=0.003) for _ in range(25_000)]  # five seconds
    assert sum(polls[:10_000]) == 8  # after rests of 10, 20 ... 640 ms
    assert sum(polls[10_000:]) == 3  # one a second
    assert [count_polls(0.0002) for _ in range(5010)][-1] > 0


def test_a_poll_that_goes_well_now_and_then_does_not_pass_for_idle_cores(count_polls):
    polled = 0
    for _ in range(10_000):
        polled += count_polls(0.0002, turn=1e-5 if polled % 10 else 0.003) > 0
    assert polled < 80  # eight losses, with nine good polls between any two


@pytest.mark.parametrize("hiccup", [0.002, 0.02, 2.0])
def test_a_rare_hiccup_of_any_length_stops_it_for_10_ms(count_polls, hiccup):
    for _ in range(20):
        assert [count_polls(0.0002) for _ in range(100)][52:].count(0) == 0
        assert count_polls(0.0002, turn=hiccup) == 1
