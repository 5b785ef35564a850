"""What both the tests and the benchmarks need. It imports neither."""
