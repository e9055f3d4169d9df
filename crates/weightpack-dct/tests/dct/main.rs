//! Tests of the public API.

mod conformance;
mod damage;
mod hctn;
mod htns;
mod limits;
mod manifest;
mod model;
mod support;
mod transform;
mod v3;
mod write;
