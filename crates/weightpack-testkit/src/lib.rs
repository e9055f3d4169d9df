//! What weightpack's tests share: a reference decoder, sample data and a mock CUDA driver.

pub mod gpu;
pub mod matrices;
pub mod modules;
pub mod reference;
pub mod samples;
mod skipping;
pub mod web;

pub use skipping::{shared, skip, skip_for_hardware};
