"""The parts of `weightpack.sync`.

A publisher cuts the weights into batches (`layout`), and stores each version of a batch as an archive: whole
in an anchor, or as an update from the version before. A small record then makes the version exist (`log`).

A subscriber finds a way from what it holds to the version that it wants, and works out each batch's new
values beside the running model (`following`). All that is left for the pause is to write the values that
differ (`patching`).
"""
