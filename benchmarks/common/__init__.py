"""What the benchmarks share: workloads, timers, worker processes and reports."""
