"""Choose, complete, split and share runs."""
