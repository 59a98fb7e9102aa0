"""One process's connection to one pool: making it (`link.py`), sending, and reading the answers.

    any thread           sends (`outbox.py`), and waits for room in memory (`backlog.py`)
    the reading thread   delivers replies (`replies.py`). It is a lone call's own thread, or else the receiver thread.
    the watcher          replaces a receiver thread that a finaliser holds up (`threads.py`)
    callbacks, logs      two threads that run the user's callbacks, and the user's log handlers (`logs.py`)

No thread starts before the first call, and the last two start only when they have work.

A *lone call* is the only thing that its process awaits from the pool. A *question* is a request other than a call,
such as a load or a broadcast, and gets one `Answer`.
"""
