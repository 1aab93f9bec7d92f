"""The paper: energy, reasoning states, features, detection, statistics and verdicts."""
