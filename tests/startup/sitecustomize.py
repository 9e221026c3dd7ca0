"""Two savings for every process of a test run. Python imports this at start-up, since it is on PYTHONPATH."""

import gc
import os

# Syncing matters only if the machine loses power. The fixture `real_fsync` restores it.
os.fsync = lambda descriptor: None
# At the default of 700, importing torch or Prefect scans the whole heap for cycles again and again.
gc.set_threshold(50_000)
