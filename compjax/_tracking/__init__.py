"""The algorithm: trackers, the rate, the start, a step, and the two front ends."""
