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


def test_it_rests_once_other_work_has_taken_its_core(count_polls):
    assert [count_polls(0.0002) for _ in range(20)][-1] > 0
    polls = [count_polls(0.0002, turn=0.003) for _ in range(10_000)]  # two seconds
    assert 1 < sum(polls) <= 13  # of 3 ms each: 1% of the time, and the credit
    assert [count_polls(0.0002) for _ in range(16_000)][-1] > 0
