from .anchored import Anchored as Anchored
from .anchored import Prediction as Prediction
from .anchored import draw_anchors as draw_anchors
from .anchored import sensitivity as sensitivity
