"""The queue of jobs, their order, and the batches that run them."""
