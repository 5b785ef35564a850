"""The workloads as other libraries do them."""
