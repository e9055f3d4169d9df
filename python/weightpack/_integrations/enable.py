"""`weightpack.enable`."""

from .diffusers import hooks as diffusers_hooks
from .lightning import serve_load_from_checkpoint
from .transformers import hooks as transformers_hooks
from .view import show_everywhere


def enable() -> None:
    """From now on, other libraries in this process open packed files, folders and Hub repositories through
    their own calls, and choose files by their own rules. Nothing is unpacked to disk.

    It imports none of those libraries, and may be called before or after they are imported, and more than
    once. A version of one that cannot be served is an error: here, or when it is imported.
    """
    transformers_hooks.install()
    diffusers_hooks.install()
    serve_load_from_checkpoint()
    show_everywhere()
