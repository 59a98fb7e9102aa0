"""The processes that hold residents and run calls, each on one device.

`main.py` starts one, and `loop.py` obeys its messages. A session's calls go through `pipeline.py`, and all others
through `runner.py`.
"""
