"""Beyond the paper: our detectors, their rivals, and experiments that need the model again."""
