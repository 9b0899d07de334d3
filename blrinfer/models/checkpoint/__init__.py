"""The checkpoint format: its schema, loading, saving and checks."""
