"""The caller's side: pools, handles, results and the connection that they share."""
