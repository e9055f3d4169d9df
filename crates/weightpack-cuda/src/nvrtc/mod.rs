//! Compiles kernels at run time, where NVRTC is installed, and keeps them in memory and on disk.
#![allow(unsafe_code)]

mod cache;
mod compiler;

use std::sync::{Arc, LazyLock};

use crate::Gpu;
use crate::module::Module;
pub use cache::CacheStats;
use cache::{Cache, Key};
use compiler::Compiler;

static CACHE: LazyLock<Cache> = LazyLock::new(|| Cache::new(cache::usual_folder()));

/// CUDA C++ to compile.
pub(crate) struct Program<'a> {
    /// The name and the text of the main file, and then of each header that it needs.
    pub(crate) sources: &'a [(&'a str, &'a str)],
    pub(crate) defines: &'a [(&'a str, String)],
}

/// Where this process's specialised kernels have come from.
pub fn cache_stats() -> CacheStats {
    CACHE.stats()
}

/// Loads a program, compiled for this GPU. Gives `None` if there is no NVRTC, or it or the driver refuses.
pub(crate) fn load(gpu: &Gpu, program: &Program<'_>) -> Option<Arc<Module>> {
    // A forked child must stop here, before it meets a lock that some thread of its parent held.
    gpu.with(|_| Ok(())).ok()?;
    let compiler = Compiler::get()?;
    let (major, minor) = gpu.info().compute_capability;
    let options = [format!("--gpu-architecture=sm_{major}{minor}"), "--std=c++17".into()];
    let prelude =
        String::from_iter(program.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")));

    let texts = program.sources.iter().flat_map(|&(name, text)| [name, text]);
    let settings = options.iter().chain([&prelude, &compiler.version, &gpu.info().name]);
    let key = Key::of(texts.chain(settings.map(String::as_str)));
    let image = CACHE.get(key, || compiler.compile(&prelude, program.sources, &options))?;
    // SAFETY: the image is NVRTC's cubin, and one from disk has matched its checksum.
    unsafe { Module::load_image(gpu, &image) }.ok()
}
