"""The storage behind `weightpack.distributed`."""
