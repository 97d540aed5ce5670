"""Row numbers to batches: the byte budget, the chunk cache, read-ahead and the gather."""
