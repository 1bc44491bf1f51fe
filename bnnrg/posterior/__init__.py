"""The result of a fit, whatever the model and the method."""
