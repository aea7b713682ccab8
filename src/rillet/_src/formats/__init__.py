"""Model files: checkpoints, SavedModel and GraphDef."""
