"""The server's pool, which no process owns."""
