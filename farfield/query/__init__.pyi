from .results import Results as Results
from .results import open_store as open_store
