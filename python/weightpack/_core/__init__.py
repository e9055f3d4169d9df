"""Opening, loading and saving checkpoints, for any array library."""
