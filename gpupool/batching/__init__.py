"""How calls become batches. The caller, the coordinator and a worker all use these rules."""
