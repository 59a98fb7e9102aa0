"""The coordinator's decisions: events come in as method calls, and commands go into an outbox for the event loop.

Nothing here waits or reads a clock: the time is an argument, and a method that "returns when to look again" gives a
time, or infinity for never. The core's only I/O is on the workers' journals, and on the files whose versions it checks.
"""
