"""The caller's side. Each layer uses only those below it.

    shared/                                   finds a server's pool, and keeps its residents alive
    pool, executor, functions, asynchronous   the public interface
    handles/                                  stand-ins for residents and sessions
    maps/                                     many items at once
    calls/                                    one call, and how to wait for it
    monitoring                                statistics and readiness
    connection/                               the way to a pool, which all of a process's threads share
    settings, server                          what a pool is started with

Code runs on the thread of whoever calls it, unless its folder's `__init__.py` says otherwise. The user's finalisers and
signal handlers can cut in on any thread: `gpupool.reentry` has the rule for that.
"""
