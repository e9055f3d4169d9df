//! A folder as it was before packing.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::calls::abandonable;
use crate::checkpoint::Checkpoint;

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct Folder {
    inner: Arc<weightpack::Folder>,
    is_local: bool,
}

#[pymethods]
impl Folder {
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        abandonable(py, move || {
            Ok(Self { inner: weightpack::Folder::open(&path)?.into(), is_local: path.exists() })
        })
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<OsString>> {
        let folder = self.inner.clone();
        Ok(abandonable(py, move || folder.names())?.into_iter().map(OsString::from).collect())
    }

    fn stored(&self, py: Python<'_>, name: PathBuf) -> PyResult<OsString> {
        let folder = self.inner.clone();
        Ok(abandonable(py, move || folder.stored(name))?.into())
    }

    fn checkpoint(&self, py: Python<'_>, name: PathBuf) -> PyResult<Checkpoint> {
        let folder = self.inner.clone();
        Ok(Checkpoint::new(abandonable(py, move || folder.checkpoint(name))?, self.is_local))
    }

    fn read<'py>(&self, py: Python<'py>, name: PathBuf) -> PyResult<Bound<'py, PyBytes>> {
        let folder = self.inner.clone();
        crate::memory::to_bytes(py, &abandonable(py, move || folder.read(name))?)
    }

    fn check_unchanged(&self, py: Python<'_>) -> PyResult<()> {
        let folder = self.inner.clone();
        abandonable(py, move || folder.check_unchanged())
    }
}
