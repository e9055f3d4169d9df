"""Checkpoints of whole training state: `save_state` and `load_state`, and the trainers that use them.

`weightpack.distributed` shares their folders of archives and their copies to pinned memory.
"""
