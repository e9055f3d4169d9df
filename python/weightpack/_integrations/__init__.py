"""Serving other libraries. `view` shows them packed folders as they were before packing, and the other
packages add what one library needs besides."""
