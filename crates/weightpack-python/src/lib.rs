//! `weightpack._native`: files, tensor handles, and transfers to and from memory that Python owns.
//!
//! It knows no array library. The package in `python/weightpack` allocates arrays and passes their addresses.

mod batch;
mod calls;
mod checkpoint;
mod command;
mod dct;
mod dlpack;
mod errors;
mod excerpt;
mod files;
mod folder;
mod gpus;
mod memory;
mod memory_file;
mod options;
mod prefix;
mod resident;
mod sources;
mod transfer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::batch::{BatchCodec, compress_bound};
    #[pymodule_export]
    use crate::checkpoint::{Checkpoint, Tensor, check};
    #[pymodule_export]
    use crate::command::run_command;
    #[pymodule_export]
    use crate::dct::DctPlan;
    #[pymodule_export]
    use crate::dlpack::{Exported, read_dlpack};
    #[pymodule_export]
    use crate::excerpt::Excerpt;
    #[pymodule_export]
    use crate::files::{check_removable, compress, decompress, is_packed_name, unlist, verify};
    #[pymodule_export]
    use crate::folder::Folder;
    #[pymodule_export]
    use crate::gpus::{prepare_loader, release_loaders};
    #[pymodule_export]
    use crate::memory_file::memory_file;
    #[pymodule_export]
    use crate::options::Options;
    #[pymodule_export]
    use crate::prefix::Prefix;
    #[pymodule_export]
    use crate::resident::{GpuPacker, Packed, Placer, Prefetcher, ResidentGroup, ResidentTensor};
    #[pymodule_export]
    use crate::sources::{address_of, is_url, name_without_secrets};
    #[pymodule_export]
    use crate::transfer::{load, release_save_buffers, save, save_file};

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        weightpack_cli::print_notices();
        Ok(())
    }

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
