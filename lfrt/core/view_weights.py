"""How `live` weighs a view's candidates. Its module and its kernel both read these.

They were learned beside the networks, then tuned on real scenes. Shipped bundles depend on them.
"""

MISS_WEIGHT = 2.3
MISS_KNEE = 0.85
OUTSIDE_WEIGHT = 1.7
MIN_NEARNESS = 0.0135
NEARNESS_POWER = 0.5
FRONT_WEIGHT = 0.15
SCORE_LIMIT = 25.0
LAST = 6  # of the grid's rows and columns

# Of `pair`, whose candidates come from carrying each camera's disparity to the view.
NOTHING = -1e5  # the height where no pixel lands
BACK_REACH = 3  # pixels to either side, within which the second candidate is the farthest surface
WIDEST_HOLE = 255
HIDING_PIXELS = 1.5  # how far a nearer surface must have moved over a candidate to halve it
MISSING_PIXELS = 4.0  # the same, for a candidate in front of what the camera has there
MIN_DISTANCE = 0.25
MIN_SHARE = 0.02
PAIR_OUTSIDE_WEIGHT = 4.0
