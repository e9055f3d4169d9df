//! What a parser finds, and how that becomes a checkpoint's tensors or a packer's regions.

mod members;

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::storage::Blocks;
use super::view::{Coding, External, Unloadable, UnloadableTensor, View};
use super::{Checksum, FileListing, Record, Region, Storage, TensorEntry, at_most, check_total_len};
use crate::{Dtype, Error, ErrorKind, Result};

pub(super) const MAX_TENSORS: usize = 1 << 18;
pub(super) const MAX_AXES: usize = 64;
/// For the names and shapes of all the tensors, and the metadata.
pub(super) const MAX_TEXT: usize = 32 << 20;
/// For all of a file's pickles. A value is visited once for each way that leads to it.
pub(super) const MAX_VISITS: usize = 1 << 23;
/// How much strides that repeat values may add to all the tensors of a file.
const MAX_REPEATED: u64 = 256 << 20;
/// With this limit, the sizes of all the tensors of a file add up within 64 bits.
const MAX_VIEW_LEN: u64 = 1 << 45;
/// The name of a tensor that is all that its file holds.
pub(super) const SOLE_NAME: &str = "tensor";

/// A tensor that a parser has found.
struct Found {
    name: String,
    /// How much of the name is the path of the tar file's member that it is in.
    prefix_len: usize,
    shape: Vec<u64>,
    stored: Range<u64>,
    form: Form,
    purpose: Purpose,
}

/// What a tensor is listed for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    Both,
    /// The packer leaves its bytes among the file's other ones.
    Loading,
    /// Its bytes are packed as values, and it is no part of the checkpoint.
    Packing,
}

/// How a tensor's stored bytes stand for it.
enum Form {
    /// Strides count values. Without them, the values are in row order.
    Values {
        dtype: Dtype,
        coding: Coding,
        strides: Option<Vec<u64>>,
    },
    /// Quantised blocks, which make this many bytes in each row.
    Blocks {
        kind: &'static str,
        record: Record,
        row_len: u64,
    },
    Unloadable(Unloadable),
}

impl Found {
    fn is_strided_in_place(&self) -> bool {
        matches!(self.form, Form::Values { coding: Coding::Raw, strides: Some(_), .. })
    }

    /// `shared` is its bytes with those of the strided tensors that overlap it.
    fn into_entry(self, shared: Range<u64>) -> Result<TensorEntry> {
        let Self { name, shape, stored, form, .. } = self;
        Ok(match form {
            Form::Values { dtype, coding: Coding::Raw, strides: None } => {
                TensorEntry { name, dtype, shape, storage: Storage::Content, range: stored }
            }
            Form::Values { dtype, coding, strides } => {
                let Some(len) = dtype.byte_len(&shape).filter(|&len| len <= MAX_VIEW_LEN) else {
                    return Err(Error::new(ErrorKind::OverLimit, "it is too large").in_tensor(&name));
                };
                let view =
                    View { name: name.clone(), stored, shared, dtype, shape: shape.clone(), coding, strides };
                TensorEntry { name, dtype, shape, storage: Storage::View(Arc::new(view)), range: 0..len }
            }
            Form::Blocks { kind, row_len, .. } => TensorEntry {
                name,
                dtype: Dtype::U8,
                shape: [&shape[..shape.len() - 1], &[row_len]].concat(),
                storage: Storage::Blocks(Arc::new(Blocks { kind, shape })),
                range: stored,
            },
            Form::Unloadable(what) => TensorEntry {
                name,
                dtype: Dtype::U8,
                shape: vec![stored.end - stored.start],
                storage: Storage::Unloadable(Arc::new(UnloadableTensor { what, shape })),
                range: stored,
            },
        })
    }
}

/// Bytes of a file that hold the values of one or more tensors.
#[derive(Clone)]
pub(super) struct StoredValues {
    pub(super) range: Range<u64>,
    pub(super) coding: Coding,
}

impl StoredValues {
    pub(super) fn raw(range: Range<u64>) -> Self {
        Self { range, coding: Coding::Raw }
    }

    /// The bytes of its values.
    pub(super) fn len(&self) -> u64 {
        match self.coding {
            Coding::Deflated(deflated, first) => deflated.len - first,
            Coding::Latin1 { len } => len,
            _ => self.range.end - self.range.start,
        }
    }

    /// The same, from this byte of its values on.
    pub(super) fn after(&self, offset: u64) -> Self {
        match self.coding {
            _ if offset == 0 => self.clone(),
            Coding::Deflated(deflated, first) => {
                Self { range: self.range.clone(), coding: Coding::Deflated(deflated, first + offset) }
            }
            _ => Self::raw(self.range.start + offset..self.range.end),
        }
    }
}

pub(super) struct Listing {
    pub(super) format: &'static str,
    found: Vec<Found>,
    /// Values of a known type, which may be more than any tensor reaches.
    storages: BTreeMap<u64, Region>,
    metadata: BTreeMap<String, String>,
    text_len: u64,
    /// What strides that repeat values have added to the tensors.
    repeated: u64,
    /// How many pickled values have been visited, in all the file's pickles.
    pub(super) visits: u64,
    /// How many arrays have their values within a pickle, whose reader must pass over each.
    pub(super) pickled_arrays: usize,
    /// That of the tensors that are being added.
    purpose: Purpose,
    /// What whoever packs the file should hear of.
    pub(super) warnings: Vec<String>,
    /// Those that a load must verify, in the order of their bytes.
    pub(super) checksums: Vec<Checksum>,
}

impl Listing {
    pub(super) fn new(format: &'static str) -> Self {
        Self {
            format,
            found: Vec::new(),
            storages: BTreeMap::new(),
            metadata: BTreeMap::new(),
            text_len: 0,
            repeated: 0,
            visits: 0,
            pickled_arrays: 0,
            purpose: Purpose::Both,
            warnings: Vec::new(),
            checksums: Vec::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    /// Gives this purpose to the tensors that `add` adds.
    pub(super) fn only_for(
        &mut self,
        purpose: Purpose,
        add: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.purpose = purpose;
        let result = add(self);
        self.purpose = Purpose::Both;
        result
    }

    /// The tensors that have been added so far are no part of the checkpoint.
    pub(super) fn keep_only_for_packing(&mut self) {
        self.found.retain(|found| found.purpose != Purpose::Loading);
        for found in &mut self.found {
            found.purpose = Purpose::Packing;
        }
    }

    /// Lists a stretch of the file whose weights have no names, so that a load of the whole file fails.
    pub(super) fn add_unloadable_rest(
        &mut self,
        name: &str,
        stored: Range<u64>,
        what: Unloadable,
    ) -> Result<()> {
        let shape = vec![stored.end - stored.start];
        self.only_for(Purpose::Loading, |listing| {
            listing.add_unloadable(name.to_owned(), shape, stored, what)
        })
    }

    fn count_text(&mut self, len: usize) -> Result<()> {
        self.text_len += len as u64;
        at_most(self.text_len, MAX_TEXT, "bytes of names, shapes and metadata")?;
        Ok(())
    }

    pub(super) fn add_metadata(&mut self, key: String, value: String) -> Result<()> {
        self.count_text(key.len() + value.len() + 2 * size_of::<String>())?;
        self.metadata.insert(key, value);
        Ok(())
    }

    fn push(&mut self, found: Found) -> Result<()> {
        at_most(self.found.len() as u64 + 1, MAX_TENSORS, "tensors")?;
        at_most(found.shape.len() as u64, MAX_AXES, "axes").map_err(|error| error.in_tensor(&found.name))?;
        let kind_len = if let Form::Unloadable(what) = &found.form { what.text_len() } else { 0 };
        self.count_text(found.name.len() + kind_len + size_of_val(&found.shape[..]))?;
        self.found.push(found);
        Ok(())
    }

    pub(super) fn add_unloadable(
        &mut self,
        name: String,
        shape: Vec<u64>,
        stored: Range<u64>,
        what: Unloadable,
    ) -> Result<()> {
        self.push(Found {
            name,
            prefix_len: 0,
            shape,
            stored,
            form: Form::Unloadable(what),
            purpose: self.purpose,
        })
    }

    /// Adds a tensor of at least one axis whose rows are whole blocks, of `row_len` bytes in all.
    pub(super) fn add_blocks(
        &mut self,
        name: String,
        shape: Vec<u64>,
        stored: Range<u64>,
        kind: &'static str,
        record: Record,
        row_len: u64,
    ) -> Result<()> {
        self.push(Found {
            name,
            prefix_len: 0,
            shape,
            stored,
            form: Form::Blocks { kind, record, row_len },
            purpose: self.purpose,
        })
    }

    /// Adds a tensor whose values, in row order, are all of the storage.
    pub(super) fn add_whole(
        &mut self,
        name: String,
        dtype: Dtype,
        shape: Vec<u64>,
        storage: StoredValues,
    ) -> Result<()> {
        let fits = dtype.byte_len(&shape).is_some_and(|len| match storage.coding {
            Coding::Varints => len / u64::from(dtype.bits() / 8) <= storage.len(),
            _ => len == storage.len(),
        });
        if !fits {
            return Err(self.misfit(&name));
        }
        let form = Form::Values { dtype, coding: storage.coding, strides: None };
        self.push(Found { name, prefix_len: 0, shape, stored: storage.range, form, purpose: self.purpose })
    }

    /// Adds a tensor that starts at value `first` of the storage, and has a stride for each axis.
    pub(super) fn add_strided(
        &mut self,
        name: String,
        dtype: Dtype,
        shape: Vec<u64>,
        strides: Vec<u64>,
        storage: &StoredValues,
        first: u64,
    ) -> Result<()> {
        let width = u64::from(dtype.bits() / 8);
        let len = dtype
            .byte_len(&shape)
            .filter(|_| shape.len() == strides.len())
            .ok_or_else(|| self.misfit(&name))?;
        if len == 0 {
            return self.add_whole(
                name,
                dtype,
                shape,
                StoredValues::raw(storage.range.start..storage.range.start),
            );
        }
        let mut reaches =
            shape.iter().zip(&strides).map(|(extent, &stride)| (extent - 1).checked_mul(stride));
        let last = reaches.try_fold(first, |sum, reach| sum.checked_add(reach?));
        let last = last.filter(|&last| last < storage.len() / width).ok_or_else(|| self.misfit(&name))?;
        let span = (last + 1 - first) * width;
        let StoredValues { mut range, coding } = storage.after(first * width);
        if coding == Coding::Raw {
            range.end = range.start + span;
        }
        if coding == Coding::Raw && self.purpose != Purpose::Loading {
            self.storages
                .entry(storage.range.start)
                .or_insert_with(|| flat(&name, dtype, storage.range.clone()));
        }
        let repeated = len.saturating_sub(span);
        if repeated > MAX_REPEATED - self.repeated {
            let why = "its strides repeat values, and a file's tensors may gain at most 256 MiB by that";
            return self.add_unloadable(name, shape, range, Unloadable::new(dtype.name(), why));
        }
        self.repeated += repeated;
        let strides =
            (!is_in_row_order(shape.iter().copied().zip(strides.iter().copied()))).then_some(strides);
        self.push(Found {
            name,
            prefix_len: 0,
            shape,
            stored: range,
            form: Form::Values { dtype, coding, strides },
            purpose: self.purpose,
        })
    }

    fn misfit(&self, name: &str) -> Error {
        super::invalid(self.format, "its shape and dtype do not match its bytes").in_tensor(name)
    }

    /// Numbers the tensors that share a name, so that none is taken for another, and sorts all by their bytes.
    pub(super) fn sort_and_make_names_unique(&mut self) {
        let mut counts = HashMap::<String, (usize, Cell<usize>)>::new();
        for found in self.found.iter().filter(|found| found.purpose != Purpose::Packing) {
            counts.entry(found.name.clone()).or_default().0 += 1;
        }
        for found in self.found.iter_mut().filter(|found| found.purpose != Purpose::Packing) {
            let (2.., number) = &counts[&found.name] else { continue };
            // The file may have a name with that number already.
            found.name = loop {
                number.set(number.get() + 1);
                let numbered = format!("{}#{}", found.name, number.get());
                if !counts.contains_key(&numbered) {
                    break numbered;
                }
            };
        }
        self.found.sort_by_key(|found| (found.stored.start, Reverse(found.stored.end), found.purpose));
    }

    /// The tensors must be sorted. `file_len` is the length of the content that they are in.
    pub(super) fn into_file_listing(mut self, file_len: u64) -> Result<FileListing> {
        self.found.retain(|found| found.purpose != Purpose::Packing);
        let mut inflated = HashMap::new();
        for found in &self.found {
            if let Form::Values { coding: Coding::Deflated(deflated, _), .. } = found.form {
                inflated.insert(found.stored.start, deflated.len);
            }
        }
        let overlapping = join_overlapping(self.found.iter().filter(|found| found.is_strided_in_place()));
        let mut tensors = Vec::new();
        for found in self.found {
            let shared = if found.is_strided_in_place() {
                overlapping[overlapping.partition_point(|run| run.end <= found.stored.start)].clone()
            } else {
                found.stored.clone()
            };
            tensors.push(found.into_entry(shared)?);
        }
        check_total_len(&tensors, file_len, inflated.values().sum())?;
        Ok(FileListing {
            format: Some(self.format),
            tensors,
            metadata: Some(self.metadata).filter(|metadata| !metadata.is_empty()),
            frames: None,
        })
    }

    /// The values that its tensors have in other files, with the name of each file.
    pub(super) fn into_external_regions(self) -> Vec<(String, Region)> {
        let mut regions = Vec::new();
        for Found { name, shape, form, .. } in self.found {
            if let Form::Unloadable(Unloadable { external: Some(External { file, range, dtype }), .. }) = form
            {
                regions.push((file, Region { range, name, dtype, shape, record: None }));
            }
        }
        regions
    }

    /// Where tensors overlap, the first counts. What they leave of a storage is a region too.
    pub(super) fn into_regions(mut self) -> Vec<Region> {
        self.found.retain(|found| found.purpose != Purpose::Loading);
        let mut regions = Vec::<Region>::new();
        for region in self.found.into_iter().filter_map(region).filter(|region| !region.range.is_empty()) {
            if regions.last().is_none_or(|last| last.range.end <= region.range.start) {
                regions.push(region);
            }
        }
        let mut rests = Vec::new();
        for Region { range, name, dtype, .. } in self.storages.into_values() {
            let within = &regions[regions.partition_point(|region| region.range.start < range.start)..];
            let within =
                within.iter().map(|region| region.range.clone()).take_while(|taken| taken.start < range.end);
            let mut start = range.start;
            for taken in within.chain(std::iter::once(range.end..range.end)) {
                if start < taken.start {
                    rests.push(flat(&name, dtype, start..taken.start));
                }
                start = taken.end;
            }
        }
        regions.extend(rests);
        regions.sort_by_key(|region| region.range.start);
        regions
    }
}

/// The runs of bytes that these tensors cover, which must be sorted.
fn join_overlapping<'a>(tensors: impl Iterator<Item = &'a Found>) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for Found { stored, .. } in tensors {
        match runs.last_mut() {
            Some(last) if stored.start < last.end => last.end = last.end.max(stored.end),
            _ => runs.push(stored.clone()),
        }
    }
    runs
}

/// Each axis is an extent and a stride.
pub(super) fn is_in_row_order(axes: impl DoubleEndedIterator<Item = (u64, u64)>) -> bool {
    let mut axes = axes.rev().filter(|&(extent, _)| extent > 1);
    axes.try_fold(1, |expected, (extent, stride)| (stride == expected).then(|| expected * extent)).is_some()
}

/// A vector of that type, or of bytes if they do not make whole values.
fn flat(name: &str, dtype: Dtype, range: Range<u64>) -> Region {
    let len = range.end - range.start;
    let width = u64::from(dtype.bits() / 8);
    let (dtype, count) = if len.is_multiple_of(width) { (dtype, len / width) } else { (Dtype::U8, len) };
    Region { range, name: name.to_owned(), dtype, shape: vec![count], record: None }
}

/// A region has its tensor's own name, by which it is matched with a base.
fn region(Found { mut name, prefix_len, shape, stored, form, .. }: Found) -> Option<Region> {
    name.drain(..prefix_len);
    match form {
        Form::Values { dtype, coding: Coding::Raw, strides: None } => {
            Some(Region { range: stored, name, dtype, shape, record: None })
        }
        // A transposed tensor is in row order once its axes are put back.
        Form::Values { dtype, coding: Coding::Raw, strides: Some(strides) } => {
            let mut axes: Vec<_> = shape.into_iter().zip(strides).collect();
            axes.sort_by_key(|&(_, stride)| Reverse(stride));
            let shape = axes.iter().map(|&(extent, _)| extent).collect();
            is_in_row_order(axes.into_iter()).then_some(Region {
                range: stored,
                name,
                dtype,
                shape,
                record: None,
            })
        }
        Form::Values { .. } => Some(flat(&name, Dtype::U8, stored)),
        Form::Blocks { record, .. } => {
            Some(Region { record: Some(record), ..flat(&name, Dtype::U8, stored) })
        }
        Form::Unloadable(what) => Some(flat(&name, what.like, stored)),
    }
}
