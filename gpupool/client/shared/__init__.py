"""The server's pool, which no process owns.

traits.py      says which processes share a pool
discovery.py   finds that pool, or starts it
resident.py    gives equal loads one resident, and moves to a new pool when files have changed
pool.py        `shared`, `preload` and `InferenceSession`
totals.py      adds the statistics of outdated pools to the current one's
patch.py       moves the sessions that libraries build into a pool
"""
