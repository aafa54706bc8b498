"""Load a model, copy it, split it into a trunk and a head, and run the trunk."""
