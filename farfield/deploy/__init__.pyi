from .detector import Detector as Detector
from .detector import Verdict as Verdict
from .detector import load_detector as load_detector
from .exporting import export as export
