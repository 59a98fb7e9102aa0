"""Claims and withdrawals, with the coordinator cutting in at every line of the worker's claim."""

import os
import sys

import pytest

from gpupool.protocol import journal


@pytest.fixture
def pages():
    fds = journal.create_journal()
    yield (opened := journal.open_journal(fds))
    for page in opened:
        page.close()
    for fd in fds:
        os.close(fd)


def claim_while(page, ticket, actions):
    """Claims a ticket, and calls `actions[n]` ahead of the n-th line of that, or afterwards if it has fewer."""
    lines = iter(range(1000))

    def trace(frame, event, _):
        if event == "line":
            actions.pop(next(lines), lambda: None)()
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        is_claimed = page.claim(ticket)
    finally:
        sys.settrace(tracer)
    for line in sorted(actions):
        actions[line]()
    return is_claimed


def outcomes_of_a_race(pages, first, second):
    """The coordinator swaps ticket 1 for ticket 2 at one line of the claim, and takes 2 back at another."""
    page = pages[0].offer(1, pages[1])
    taken_back, later = [], []

    def swap():
        taken_back.append(page.take_back())
        later.append((pages[0] if taken_back[0] else pages[2]).offer(2, pages[1]))

    is_claimed = claim_while(page, 1, {first: swap, second: lambda: taken_back.append(later[0].take_back())})
    return is_claimed, *taken_back


def test_a_late_claim_never_keeps_a_later_dispatch_from_being_taken_back(pages):
    outcomes = {outcomes_of_a_race(pages, first, second) for second in range(14) for first in range(second)}
    assert outcomes == {(False, True, True), (True, False, True)}
