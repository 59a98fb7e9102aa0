"""The servers and scripts that the benchmarks start, each in processes of its own."""
