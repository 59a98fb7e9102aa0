"""Batch jobs: a model over a data set, into Parquet, resumed after any stop."""
