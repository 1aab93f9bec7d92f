"""Files, datasets and other tools' logs, read into problems and traces."""
