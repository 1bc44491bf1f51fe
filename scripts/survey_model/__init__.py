"""The training data of the survey model, its augmentation, and its scores."""
