"""What callers, the coordinator and workers have in common: messages, values and shared memory."""
