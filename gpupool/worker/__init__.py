"""The processes that hold residents and run calls, each on one device and one thread."""
