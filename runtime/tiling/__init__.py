"""The tile planner, and the loop that follows its plan."""
