"""Rewards. Each grader gives a response a `Score`, and the rubric adds those up to its `Reward`."""
