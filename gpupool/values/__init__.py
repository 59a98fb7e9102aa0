"""How objects travel between processes: payloads, segments, pickling, and a script's definitions."""
