//! The library's options, by their own names.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use weightpack::{Codec, Result};

use crate::checkpoint::Checkpoint;
use crate::errors::{OrRaise, bad_argument};

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Options {
    inner: weightpack::Options,
    pub(crate) base: Option<Arc<weightpack::Checkpoint>>,
    /// Whether reading the base, if there is one, runs no Python code and waits for no server.
    pub(crate) is_local: bool,
    /// Zero leaves the number to the library.
    pub(crate) threads: usize,
}

impl Options {
    pub(crate) fn to_library(&self) -> weightpack::Options {
        self.inner.clone()
    }
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (
        *, threads = 0, force = false, codec = "auto", best = false, base = None, bits = None, device = "cpu",
        accept = Vec::new(), follow_links = false, include = Vec::new(), exclude = Vec::new(),
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        threads: i64,
        force: bool,
        codec: &str,
        best: bool,
        base: Option<&Checkpoint>,
        bits: Option<f64>,
        device: &str,
        accept: Vec<PathBuf>,
        follow_links: bool,
        include: Vec<String>,
        exclude: Vec<String>,
    ) -> PyResult<Self> {
        let make = || {
            let threads = threads.try_into().map_err(|_| bad_argument("threads cannot be negative"))?;
            let mut inner = weightpack::Options::new().threads(threads).force(force).best(best);
            inner = inner.codec(codec_named(codec)?).device(device.parse()?);
            inner = inner.accept(accept).follow_links(follow_links).include(include).exclude(exclude);
            if let Some(base) = base {
                inner = inner.base(base.inner.clone());
            }
            if let Some(bits) = bits {
                inner = inner.bits(bits);
            }
            Ok(Self {
                inner,
                base: base.map(|base| base.inner.clone()),
                is_local: base.is_none_or(|base| base.is_local),
                threads,
            })
        };
        make().or_raise(py)
    }
}

fn codec_named(name: &str) -> Result<Codec> {
    match name {
        "auto" => Ok(Codec::Auto),
        "zstd" => Ok(Codec::Zstd),
        "lz4" => Ok(Codec::Lz4),
        _ => Err(bad_argument(format_args!("\"{name}\" is not auto, zstd or lz4"))),
    }
}
