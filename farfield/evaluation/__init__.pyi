from .calibration import reliability_curve as reliability_curve
from .calibration import smooth_ece as smooth_ece
from .drift import DriftTest as DriftTest
from .ood import bootstrap_intervals as bootstrap_intervals
from .ood import ood_metrics as ood_metrics
from .probes import linear_probe as linear_probe
from .threshold import Threshold as Threshold
