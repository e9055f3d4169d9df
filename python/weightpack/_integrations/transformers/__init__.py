"""Loading the models of transformers."""
