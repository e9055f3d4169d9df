//! Loading and saving as futures.

use std::io;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use weightpack::{
    Checkpoint, Contents, Dtype, GpuLoader, Options, Progress, Source, TensorData, nonblocking,
};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::BF16;

use crate::support::*;

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

#[allow(clippy::ptr_arg)]
fn describe(bytes: &Vec<u8>) -> weightpack::Result<Contents<'_>> {
    Contents::new("m", [TensorData::on_host("w", Dtype::Bf16, &[50_000], bytes)], None)
}

#[test]
fn what_is_saved_loads_on_both_devices() {
    on_gpu(|| {
        one_thread().block_on(async {
            let (folder, bytes) = (tempfile::tempdir().unwrap(), BF16.values(50_000, 1));
            nonblocking::save(folder.path().join("m"), bytes.clone(), describe, Options::new())
                .await
                .unwrap();
            let tensors = nonblocking::open(folder.path().join("m")).await.unwrap().tensors().to_vec();
            assert!(*nonblocking::load(tensors.clone(), Options::new()).await.unwrap().0[0] == bytes);
            let on_gpu =
                nonblocking::load_to_gpu(Arc::new(GpuLoader::new(0).unwrap()), tensors, Options::new());
            assert!(on_gpu.await.unwrap().0[0].to_vec().unwrap() == bytes);
        });
    });
}

/// A source whose first read of weights waits for the test.
struct Gated(Vec<u8>, Arc<Barrier>);

impl Source for Gated {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if offset < 1000 && buffer.len() > 500_000 {
            self.1.wait();
        }
        self.0.read_at(offset, buffer)
    }
}

#[test]
fn the_runtime_runs_on_and_a_dropped_load_stops() {
    let (gate, progress) = (Arc::new(Barrier::new(2)), Progress::default());
    let checkpoint =
        Checkpoint::from_source("m", Gated(pack(&one_tensor(4_000_000, 1)), gate.clone())).unwrap();
    let (runtime, options) = (one_thread(), Options::new().threads(1).progress(&progress));
    let load = nonblocking::load(checkpoint.tensors().to_vec(), options.clone());
    // The timer can fire only if the load is not holding the runtime's one thread.
    assert!(runtime.block_on(async { tokio::time::timeout(Duration::from_millis(20), load).await }).is_err());
    gate.wait();
    drop(runtime);
    assert!(progress.done() > 0 && progress.done() < progress.total() / 2);
    // The caller's own progress is not cancelled with it.
    weightpack::load(open(one_tensor(10, 1)).tensors(), &options).unwrap();
}

#[test]
fn a_dropped_save_leaves_nothing() {
    let (folder, gate, runtime) = (tempfile::tempdir().unwrap(), Arc::new(Barrier::new(2)), one_thread());
    let owner = (BF16.values(50_000, 1), gate.clone());
    let save = nonblocking::save(
        folder.path().join("m"),
        owner,
        |(bytes, gate)| (gate.wait(), describe(bytes)).1,
        Options::new(),
    );
    assert!(runtime.block_on(async { tokio::time::timeout(Duration::from_millis(20), save).await }).is_err());
    gate.wait();
    drop(runtime);
    assert!(tree(folder.path()).is_empty());
}
