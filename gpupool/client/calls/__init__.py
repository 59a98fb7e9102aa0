"""One call: what is called (`encoding.py`), its way there and back (`call.py`), and the objects that wait for it.

The calling thread encodes and sends. The connection's reading thread runs `Call.deliver`, and so any `on_done`. The
thread that asks for the result unpickles it. In a worker, `deadlock.py` has a thread of its own.
"""
