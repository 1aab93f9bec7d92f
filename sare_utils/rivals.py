def recorded_scores(run, runs, analysis): return None
