"""The processes that hold residents and run calls, each on one device.

A worker runs one piece of the user's code at a time, on its main thread. Its files, by subject:

- Messages: `main.py` starts the process, `loop.py` obeys the coordinator, and `mailbox.py` talks to it.
- Calls: a session's go through `pipeline.py`, and all others through `runner.py`. Both use `transfer.py` for values and
  `health.py` for the worker's limits. `streams.py` and `locks.py` have the generators.
- Residents: `residents.py` builds them, and `describing.py` describes them for their handles. `room.py` frees sessions,
  `kept.py` holds their files, and `onnx/` has the sessions themselves.
- Which files the answers depend on: `sources.py`, with `hooks.py`, `stack.py` and `unseen.py`.
- The script's globals: `namespace.py`, and the files that it imports.
- What a call shares with its caller: `logs.py`, `tracing.py`, `debugging.py` and `variables.py`.
"""
