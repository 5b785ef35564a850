"""What the benchmarks share: timers, worker processes and reports."""
