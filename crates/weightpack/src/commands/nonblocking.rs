//! Loading and saving as futures, for Tokio.
//!
//! The work runs on Tokio's blocking pool and on threads of its own, never on the runtime's workers. Each future
//! owns what the work touches, so it may be dropped at any time: the work then stops soon, frees its buffers and
//! removes its unfinished output.
//!
//! ```no_run
//! # async fn example() -> weightpack::Result<()> {
//! use weightpack::{Options, nonblocking};
//!
//! let checkpoint = nonblocking::open("model.safetensors.wpk").await?;
//! let (tensors, stats) = nonblocking::load(checkpoint.tensors().to_vec(), Options::new()).await?;
//! # Ok(()) }
//! ```

use std::path::PathBuf;
use std::sync::Arc;

use weightpack_cuda::DeviceBuffer;

use crate::formats::FileKind;
use crate::{
    Checkpoint, Contents, Error, ErrorKind, GpuLoader, HostBuffer, Options, Output, Progress, Report, Result,
    Stats, Tensor,
};

struct CancelOnDrop(Progress);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Runs any of this crate's calls as a future. It must be given the options that `call` receives.
///
/// ```no_run
/// # async fn example() -> weightpack::Result<()> {
/// let call = |options: &weightpack::Options| weightpack::compress("model", "model.wpk", options);
/// let report = weightpack::nonblocking::run(weightpack::Options::new(), call).await?;
/// # Ok(()) }
/// ```
pub async fn run<T: Send + 'static>(
    options: Options,
    call: impl FnOnce(&Options) -> Result<T> + Send + 'static,
) -> Result<T> {
    let guard = CancelOnDrop(options.progress.child());
    let options = options.progress(&guard.0);
    let task = tokio::task::spawn_blocking(move || options.progress.scope(|| call(&options)));
    match task.await {
        Ok(result) => result,
        Err(failure) if failure.is_panic() => std::panic::resume_unwind(failure.into_panic()),
        Err(_) => Err(Error::new(ErrorKind::Cancelled, "the runtime is shutting down")),
    }
}

/// See [`Checkpoint::open`].
pub async fn open(path: impl Into<PathBuf>) -> Result<Checkpoint> {
    let path = path.into();
    run(Options::new(), |_| Checkpoint::open(path)).await
}

/// See [`crate::load`].
pub async fn load(tensors: Vec<Tensor>, options: Options) -> Result<(Vec<HostBuffer>, Stats)> {
    run(options, move |options| crate::load(&tensors, options)).await
}

/// See [`GpuLoader::load`].
pub async fn load_to_gpu(
    loader: Arc<GpuLoader>,
    tensors: Vec<Tensor>,
    options: Options,
) -> Result<(Vec<DeviceBuffer>, Stats)> {
    run(options, move |options| loader.load(&tensors, options)).await
}

/// Writes an archive of the contents that `describe` finds in `owner`, which holds the tensors' memory.
pub async fn save<T: Send + 'static>(
    path: impl Into<PathBuf>,
    owner: T,
    describe: impl FnOnce(&T) -> Result<Contents<'_>> + Send + 'static,
    options: Options,
) -> Result<Report> {
    let path = path.into();
    FileKind::ARCHIVE.check_name(&path)?;
    run(options, move |options| {
        let options = &options.clone().destination(&path);
        Output::write(path, options, |file| describe(&owner)?.write_packed(file, options))
    })
    .await
}
