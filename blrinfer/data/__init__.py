"""Reading texts and images, for the converter and the evaluator alike."""
