"""What every step is made of: its key, its stored output, the graph of jobs, and the workers."""
