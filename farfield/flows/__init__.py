"""What runs, and in what order. `graph.py` shows the whole pipeline, and `study.py` starts it."""

import os

# Set before anything imports prefect. A user's own setting stands.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
