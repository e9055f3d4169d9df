//! Finding the tensors in a file of any known format, without reading their values.

mod checksums;
pub(crate) mod frames;
mod gguf;
pub(crate) mod hct;
mod header_copies;
mod kept_values;
mod listing;
mod naming;
mod npy;
mod npz;
mod onnx;
mod pickle;
mod reader;
pub(crate) mod safetensors;
mod sniff;
mod storage;
pub(crate) mod store;
mod tar;
mod torch;
mod view;
mod zip;

use std::ops::Range;

pub(crate) use checksums::{Checksum, verify_checksums};
pub(crate) use kept_values::Fetch;
use listing::Purpose;
pub use naming::is_packed_name;
pub(crate) use naming::{FileKind, has_extension, has_weight_extension, name_of, says_packed};
pub(crate) use sniff::{Format, sniff};
pub(crate) use storage::{FileListing, LOSSY_KEY, Metadata, Storage, TensorEntry};
use store::Store;
pub(crate) use tar::FORMAT as TAR;
pub(crate) use view::{Backing, External, View};
use weightpack_dct::hct::ReadOptions;

use crate::archive::HeaderCopies;
use crate::error::InFile;
use crate::{Dtype, Error, ErrorKind, Result};

/// Of the faults in a tar file's members, only so many are told.
const MAX_WARNINGS: usize = 5;

/// A run of a file's bytes that holds values of one type, in row order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    /// With `dtype`, it accounts for every byte of `range`.
    pub(crate) shape: Vec<u64>,
    /// The layout of its quantised blocks, if it has such. `dtype` is then U8.
    pub(crate) record: Option<Record>,
}

/// A quantised block of GGUF.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    /// The bytes in a block.
    pub(crate) len: usize,
    /// Where its f16 scales lie. It is empty if there are none.
    pub(crate) scales: Range<usize>,
}

impl From<TensorEntry> for Region {
    fn from(TensorEntry { name, dtype, shape, range, .. }: TensorEntry) -> Self {
        Self { range, name, dtype, shape, record: None }
    }
}

/// Where a file's values lie, which is what the packer cuts along.
#[derive(Default)]
pub(crate) struct Layout {
    /// Sorted, not empty and not overlapping, with gaps.
    pub(crate) regions: Vec<Region>,
    pub(crate) is_safetensors: bool,
    /// What the file's metadata says was lost, if it is marked as lossy.
    pub(crate) lossy_mark: Option<String>,
    /// What whoever packs the file should hear of.
    pub(crate) warnings: Vec<Error>,
    /// What its archive should keep a copy of. Only [`layout`] finds these.
    pub(crate) headers: HeaderCopies,
}

/// Lists the tensors of a file of any format.
pub(crate) fn list(store: &Store<'_>) -> Result<FileListing> {
    match sniff(store)? {
        Format::Safetensors(header) => {
            let header = header.check(store.len()).in_file(&store.name)?;
            Ok(FileListing { format: None, tensors: header.tensors, metadata: header.metadata, frames: None })
        }
        Format::HctModel(header) => hct::list_model(store, header, &ReadOptions::new()),
        Format::HctTensor => hct::list_tensor(store, &ReadOptions::new()),
        // Other readers would refuse another container under this name, so its owner should hear what it is.
        Format::Container(_) if has_extension(&store.name, "safetensors") => Err(safetensors::refusal(store)),
        Format::Container(container) => {
            let mut listing = crate::io::opening(&store.name, || container.list(store, Purpose::Loading))?;
            // An archive has checksums of its own.
            if store.index.is_none() {
                store.checksums.get_or_init(|| std::mem::take(&mut listing.checksums));
            }
            listing.into_file_listing(store.len()).in_file(&store.name)
        }
        Format::Frames(frames) => frames.list(store),
        Format::Unknown(refusal) => Err(refusal),
    }
}

/// Finds a file's regions. It fails if the file is damaged, compressed already, or of no known format.
pub(crate) fn regions(store: &Store<'_>) -> Result<Layout> {
    find_regions(store, |_| Ok(HeaderCopies::default()))
}

/// The same for a plain file that is about to be packed, with its headers.
pub(crate) fn layout(store: &Store<'_>) -> Result<Layout> {
    find_regions(store, |container| header_copies::choose(container, store))
}

/// `copy_headers` is called for a container that has headers between its tensors.
fn find_regions(
    store: &Store<'_>,
    copy_headers: impl FnOnce(&sniff::Container) -> Result<HeaderCopies>,
) -> Result<Layout> {
    if !store.described_regions.is_empty() {
        return Ok(Layout {
            regions: sound_regions(&store.described_regions, store.len()),
            ..Layout::default()
        });
    }
    match sniff(store)? {
        Format::Safetensors(header) => {
            let header = header.check(store.len()).in_file(&store.name)?;
            let tensors = header.tensors.into_iter().filter(|tensor| !tensor.range.is_empty());
            Ok(Layout {
                regions: tensors.map(Region::from).collect(),
                is_safetensors: true,
                lossy_mark: header.metadata.and_then(|mut metadata| metadata.remove(LOSSY_KEY)),
                ..Layout::default()
            })
        }
        Format::Container(container) => crate::io::scanning(|| {
            let is_misnamed = has_extension(&store.name, "safetensors");
            let mut listing = match container.list(store, Purpose::Packing) {
                Err(error) if is_misnamed && error.is_about_content() => {
                    return Err(safetensors::refusal(store));
                }
                listing => listing?,
            };
            let mut causes = std::mem::take(&mut listing.warnings);
            causes.truncate(MAX_WARNINGS);
            if is_misnamed {
                causes.push(format!("it is named as safetensors, and is {}", container.kind.what));
            }
            let warning = |cause| Error::new(ErrorKind::WrongFormat, cause).in_file(&store.name);
            let warnings = causes.into_iter().map(warning).collect();
            let has_index = [gguf::FORMAT, torch::FORMAT].contains(&listing.format);
            let pickled_arrays = listing.pickled_arrays;
            let regions = listing.into_regions();
            let unindexed = if has_index { pickled_arrays } else { regions.len().max(pickled_arrays) };
            let is_scattered = unindexed >= header_copies::MIN_GROUPS;
            let headers = if is_scattered { copy_headers(container)? } else { HeaderCopies::default() };
            Ok(Layout { regions, warnings, headers, ..Layout::default() })
        }),
        Format::HctModel(_) | Format::HctTensor | Format::Frames(_) => Err(safetensors::refusal(store)),
        Format::Unknown(refusal) => Err(refusal),
    }
}

/// Those that a file of this length has, in order. Where they overlap, the first counts.
fn sound_regions(described: &[Region], len: u64) -> Vec<Region> {
    let mut regions = described.to_vec();
    regions.retain(|region| !region.range.is_empty() && region.range.end <= len);
    regions.sort_by_key(|region| region.range.start);
    regions.dedup_by(|next, kept| next.range.start < kept.range.end);
    regions
}

/// The values that an ONNX model has in other files, with the name of each file. Any other file has none.
pub(crate) fn external_regions(store: &Store<'_>) -> Result<Vec<(String, Region)>> {
    if !onnx::recognise(&sniff::read_magic(store.len(), |len| store.read_start(len))?) {
        return Ok(Vec::new());
    }
    Ok(crate::io::scanning(|| onnx::list(store)).in_file(&store.name)?.into_external_regions())
}

/// Whether a file's content is a sound checkpoint, or a tar file with weights in it.
pub(crate) fn holds_weights(store: &Store<'_>) -> Result<bool> {
    let start = sniff::read_magic(store.len(), |len| store.read_start(len))?;
    let found = match sniff::Container::recognising(&start) {
        _ if safetensors::starts_with_header(&start) => safetensors::Header::read(store).map(|_| true),
        Some(container) => crate::io::scanning(|| container.try_list(store, Purpose::Loading))
            .map(|listing| listing.is_some_and(|found| !found.is_empty())),
        None => Ok(false),
    };
    match found {
        Err(error) if error.is_about_content() => Ok(false),
        found => found,
    }
}

/// What an archive or a file of frames is restored as, if its first bytes tell.
pub(crate) fn restored_kind(store: &Store<'_>) -> Result<Option<FileKind>> {
    let start = match frames::Frames::of(store)? {
        Some(frames) if frames.is_blob() => return Ok(Some(FileKind::SAFETENSORS)),
        Some(frames) => frames.start_of_content(store, sniff::MAGIC_LEN as usize)?,
        None => sniff::read_magic(store.len(), |len| store.read_start(len))?,
    };
    Ok(sniff::kind_of(&start))
}

fn invalid(format: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::WrongFormat, format_args!("not a valid {format} file: {cause}"))
}

/// Fails if there are more than `limit` of something.
fn at_most(count: u64, limit: usize, what: &str) -> Result<usize> {
    if count > limit as u64 {
        return Err(Error::new(ErrorKind::OverLimit, format_args!("it is over the limit of {limit} {what}")));
    }
    Ok(count as usize)
}

/// Fails if tensors would take far more memory than their file could fill, as when thousands name the same bytes.
/// `inflated_len` is what the file's deflated or otherwise compressed values may come to.
pub(crate) fn check_total_len<'a>(
    tensors: impl IntoIterator<Item = &'a TensorEntry>,
    file_len: u64,
    inflated_len: u64,
) -> Result<()> {
    // A model may use one layer many times over, and list its weights under each name.
    const MAX_TIMES_LISTED: u128 = 64;
    const ALLOWANCE: u128 = 512 << 20;
    let loadable = tensors.into_iter().filter(|tensor| !matches!(tensor.storage, Storage::Unloadable(_)));
    let total: u128 = loadable.map(|tensor| u128::from(tensor.range.end - tensor.range.start)).sum();
    let limit = MAX_TIMES_LISTED * u128::from(file_len) + u128::from(inflated_len) + ALLOWANCE;
    if total <= limit {
        return Ok(());
    }
    let cause = format_args!(
        "its tensors would take {total} bytes, which is over the limit of {limit} for a file of its size"
    );
    Err(Error::new(ErrorKind::OverLimit, cause))
}
