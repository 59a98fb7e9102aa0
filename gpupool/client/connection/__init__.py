"""One process's way to one pool: making it (`link.py`), sending, and reading the answers.

    any thread         sends (`outbox.py`), and waits for room in memory (`backlog.py`)
    the reader         delivers replies (`replies.py`). It is a lone call's own thread, or else the receiver thread.
    the watcher        replaces a receiver that a finaliser holds up (`threads.py`)
    callbacks, logs    two threads that run the user's callbacks, and the user's log handlers (`logs.py`)

No thread starts before the first call, and the last two only when they have work.
"""
