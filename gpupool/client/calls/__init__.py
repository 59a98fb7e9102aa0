"""One call: what is called (`encoding.py`), its way there and back (`call.py`), and the objects that wait for it.

The calling thread encodes and sends. The connection's reader runs `Call.deliver`, and so any `on_done`. Whichever
thread asks for the result unpickles it. In a worker, `deadlock.py` has a thread of its own.
"""
