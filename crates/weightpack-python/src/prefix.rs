//! Small objects under a store's prefix. `weightpack._core.place` has the same calls for a local folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightpack::{Listed, Options};

use crate::calls::{abandonable, cancellable};

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Prefix(Arc<weightpack::Prefix>);

#[pymethods]
impl Prefix {
    #[new]
    fn open(py: Python<'_>, address: PathBuf) -> PyResult<Self> {
        abandonable(py, move || Ok(Self(weightpack::Prefix::open(&address)?.into())))
    }

    fn write(&self, py: Python<'_>, name: &str, data: &[u8], replace: bool) -> PyResult<()> {
        cancellable(py, Options::new(), |_| self.0.write(name, data.to_vec(), replace))
    }

    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyBytes>> {
        crate::memory::to_bytes(py, &cancellable(py, Options::new(), |_| self.0.read(name))?)
    }

    fn download(&self, py: Python<'_>, names: Vec<String>, folder: PathBuf) -> PyResult<()> {
        cancellable(py, Options::new(), |_| self.0.download(&names, &folder))
    }

    fn exists(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        cancellable(py, Options::new(), |_| self.0.exists(name))
    }

    fn delete(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        cancellable(py, Options::new(), |_| self.0.delete(name))
    }

    fn list(&self, py: Python<'_>, folder: &str) -> PyResult<Vec<(String, u64, f64)>> {
        let entry = |Listed { name, size, modified, .. }| {
            (name, size, modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
        };
        Ok(cancellable(py, Options::new(), |_| self.0.list(folder, false))?.into_iter().map(entry).collect())
    }

    /// The path, size and version of each object at any depth.
    fn tree(&self, py: Python<'_>) -> PyResult<Vec<(String, u64, String)>> {
        let entry = |Listed { name, size, modified, entity_tag }| {
            (name, size, entity_tag.unwrap_or_else(|| format!("{modified:?}")))
        };
        Ok(cancellable(py, Options::new(), |_| self.0.list("", true))?.into_iter().map(entry).collect())
    }
}
