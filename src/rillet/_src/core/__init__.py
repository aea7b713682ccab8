"""Values, op definitions and the one dispatch."""
