//! Tests of the public interface, with libzstd as the oracle.

mod bad_input;
mod dictionaries;
mod levels;
mod manifest;
mod memory;
mod optimal;
mod round_trip;
mod streams;
mod support;
mod training;
mod updates;
