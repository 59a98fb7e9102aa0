"""The coordinator's decisions: events come in as method calls, and commands go into an outbox for the event loop.

Nothing here waits or reads a clock, so tests can drive the core through simulated deaths, timeouts and reloads. The
time is an argument, and a method that "returns when to look again" gives a time, or infinity for never. The core's only
I/O is on the workers' journals, and on the files whose versions it checks.

core.py takes the events. A call goes through calls.py, waits in queue.py, and is sent to a worker by scheduler.py.
supervisor.py decides which workers exist, and what they build. state.py has the records that all of them share.

    piece       consecutive items of one call, which wait together
    rank        what the queue orders by: a call's priority, or just below that if the call is too large for one batch
    flight      the core's record of a dispatch that has not ended
    staged      of a dispatch: sent to a busy worker, and not yet claimed, so it can still be taken back
    turn        a place in the queue's rotation among residents, callers and lines
    seat        a worker's index and device, which its replacement takes over
    generation  the workers of one start or reload
    chore       a worker's building, updating or dropping of a resident; the worker runs no call meanwhile
    retired     of a worker: it finishes what it has begun and serves its pins, and is then replaced
"""
