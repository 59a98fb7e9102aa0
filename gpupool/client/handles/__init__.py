"""The caller's stand-ins for residents, and the references by which they reach them."""
