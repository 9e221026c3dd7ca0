"""The steps of the pipeline. Each module holds one subject: its steps, their outputs, and their wiring."""
