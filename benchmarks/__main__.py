"""Runs the headline benchmark."""

from benchmarks.fused import main

main()
