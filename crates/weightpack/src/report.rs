//! What a call that writes or checks files did.

use crate::Loss;
use crate::formats::store::Store;

/// What was done.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The number of files.
    pub files: usize,
    /// How many of them an earlier run had finished before it was stopped.
    pub files_resumed: usize,
    /// Their size unpacked.
    pub bytes: u64,
    /// Their size packed.
    pub stored_bytes: u64,
    /// The share of `bytes` that was meant for the GPU and decoded on the CPU.
    pub bytes_decoded_on_cpu: u64,
    /// The share of `bytes` that a GPU encoded. The CPU did the rest.
    pub bytes_encoded_on_gpu: u64,
    /// The share of `bytes` that was packed as a difference from a base.
    pub bytes_from_base: u64,
    /// What was lost, if the archives are lossy.
    pub loss: Option<Loss>,
    /// How many of the files were encoded to HCT, or decoded from it.
    pub hct_files: usize,
    /// What encoding to HCT did to each tensor.
    pub tensor_losses: Vec<TensorLoss>,
    /// What the user should hear of, a line each.
    pub warnings: Vec<String>,
}

impl Report {
    /// That of one file, with what its store knows.
    pub(crate) fn of(store: &Store<'_>) -> Self {
        Self {
            files: 1,
            bytes: store.len(),
            stored_bytes: store.file_len,
            loss: store.loss(),
            ..Self::default()
        }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.files += other.files;
        self.files_resumed += other.files_resumed;
        self.bytes += other.bytes;
        self.stored_bytes += other.stored_bytes;
        self.bytes_decoded_on_cpu += other.bytes_decoded_on_cpu;
        self.bytes_encoded_on_gpu += other.bytes_encoded_on_gpu;
        self.bytes_from_base += other.bytes_from_base;
        self.loss = Loss::join(self.loss, other.loss);
        self.hct_files += other.hct_files;
        self.tensor_losses.extend(other.tensor_losses);
        self.warnings.extend(other.warnings);
    }
}

/// What encoding to HCT did to one tensor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorLoss {
    /// The tensor's name.
    pub tensor: String,
    /// The square root of the sum of its squares.
    pub norm: f64,
    /// The RMS of the change over the RMS of the tensor.
    pub relative_error: f64,
    /// The cosine between the tensor and its decoded form.
    pub cosine: f64,
}

impl TensorLoss {
    /// The relative error of several tensors, taken together.
    pub fn overall(losses: &[Self]) -> f64 {
        let change: f64 = losses.iter().map(|loss| (loss.norm * loss.relative_error).powi(2)).sum();
        let whole: f64 = losses.iter().map(|loss| loss.norm.powi(2)).sum();
        if whole > 0.0 { (change / whole).sqrt() } else { 0.0 }
    }
}
