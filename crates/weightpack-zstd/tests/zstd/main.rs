//! Tests of the public interface, with libzstd as the oracle.

mod manifest;
mod round_trip;
mod streams;
mod support;
