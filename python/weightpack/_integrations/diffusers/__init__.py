"""Loading the pipelines and models of diffusers."""
