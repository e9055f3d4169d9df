//! Sorting a load's requests by how their tensors are stored.

use weightpack_cuda::DeviceSlice;

use crate::formats::frames::Frames;
use crate::formats::hct::HctTensor;
use crate::formats::store::Store;
use crate::formats::{Checksum, Storage, View, verify_checksums};
use crate::{Result, Tensor};

/// Where a load finds the base that deltas are added to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BaseLocation {
    InOptions,
    InTargets,
}

/// Where loaded bytes go.
pub(super) trait Target: Sized + Send {
    fn len(&self) -> usize;
    fn split(self, at: usize) -> (Self, Self);
}

impl Target for &mut [u8] {
    fn len(&self) -> usize {
        <[u8]>::len(self)
    }

    fn split(self, at: usize) -> (Self, Self) {
        self.split_at_mut(at)
    }
}

impl Target for DeviceSlice<'_> {
    fn len(&self) -> usize {
        DeviceSlice::len(*self)
    }

    fn split(self, at: usize) -> (Self, Self) {
        (self.slice(..at), self.slice(at..))
    }
}

/// A bare length, for bytes that are decoded and not kept.
impl Target for usize {
    fn len(&self) -> usize {
        *self
    }

    fn split(self, at: usize) -> (Self, Self) {
        (at, self - at)
    }
}

/// A target to fill with bytes of a store, from `start` on. The route says which bytes those are.
pub(super) struct Request<'a, T> {
    pub(super) store: &'a Store<'a>,
    pub(super) start: u64,
    pub(super) target: T,
}

/// A request for bytes that are not the store's content, and what they are decoded by.
pub(super) struct Routed<'a, Via, T> {
    pub(super) via: &'a Via,
    pub(super) request: Request<'a, T>,
}

/// A load's requests. Each loader takes this apart whole, so that a new route does not compile until both serve it.
pub(super) struct Routes<'a, T> {
    pub(super) content: Vec<Request<'a, T>>,
    pub(super) frames: Vec<Routed<'a, Frames, T>>,
    pub(super) views: Vec<Routed<'a, View, T>>,
    pub(super) hct: Vec<Routed<'a, HctTensor, T>>,
    pub(super) totals: Totals<'a>,
}

/// What a load's requests come to.
#[derive(Default)]
pub(super) struct Totals<'a> {
    pub(super) tensors: usize,
    pub(super) bytes: u64,
    /// The stores that they read, without repeats in a row.
    stores: Vec<&'a Store<'a>>,
    /// The checksums that those have for what is read, and that no loader verifies.
    checksums: Vec<(&'a Store<'a>, &'a Checksum)>,
}

impl Totals<'_> {
    /// Fails if any of the files has been written to since it was opened, or fails a checksum of its own.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.stores.iter().try_for_each(|store| store.check_unchanged())?;
        verify_checksums(&self.checksums)
    }
}

impl<'a, T: Target> Routes<'a, T> {
    /// Fails if a tensor cannot be loaded, or its target has another size.
    pub(super) fn new(pairs: impl IntoIterator<Item = (&'a Tensor, T)>) -> Result<Self> {
        let mut routes = Self {
            content: Vec::new(),
            frames: Vec::new(),
            views: Vec::new(),
            hct: Vec::new(),
            totals: Totals::default(),
        };
        for (tensor, target) in pairs {
            routes.add(tensor, target)?;
        }
        Ok(routes)
    }

    fn add(&mut self, tensor: &'a Tensor, target: T) -> Result<()> {
        let store = &*tensor.store;
        let len = target.len();
        let request = Request { store, start: tensor.entry.range.start, target };
        match &tensor.entry.storage {
            Storage::Content | Storage::Blocks(_) => self.content.push(request),
            Storage::Frames(frames) => self.frames.push(Routed { via: frames, request }),
            Storage::View(view) => self.views.push(Routed { via: view, request }),
            Storage::Hct(hct) => self.hct.push(Routed { via: hct, request }),
            Storage::Unloadable(unloadable) => {
                return Err(unloadable.refusal().in_tensor(tensor.name()).in_file(tensor.file()));
            }
        }
        if len != tensor.byte_len() {
            return Err(
                tensor.bad_argument(format_args!("it has {} bytes, and its target {len}", tensor.byte_len()))
            );
        }
        let stored_at = if let Storage::View(view) = &tensor.entry.storage {
            view.stored.start
        } else {
            tensor.entry.range.start
        };
        self.totals
            .checksums
            .extend(store.checksum_due_at(stored_at).filter(|_| len > 0).map(|due| (store, due)));
        self.totals.tensors += 1;
        self.totals.bytes += len as u64;
        if !self.totals.stores.last().is_some_and(|&last| std::ptr::eq(last, store)) {
            self.totals.stores.push(store);
        }
        Ok(())
    }
}
