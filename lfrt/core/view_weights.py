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
