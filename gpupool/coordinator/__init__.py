"""The process that queues calls and supervises workers. It never unpickles, and loads neither NumPy nor CUDA.

main.py is the event loop, which does the I/O, and core/ makes the decisions. One thread handles every call, so any work
that is done here for each call caps the speed of the whole pool.
"""
