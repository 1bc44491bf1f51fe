"""The radio galaxy classifier: its model, objective, posterior and recipes."""
