"""Each pass takes a plan and returns a better one. `planning.planner` lists them in order."""
