//! Keeping the values that many views are made from, so that loading them all does not read those values for each.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::view::Backing;
use crate::HostBuffer;
use crate::workers::lock;

/// Values are kept once reading them for one view at a time has wasted this many times their size.
const MAX_WASTE: u64 = 2;
/// The most that a file keeps, unless one backing alone is larger.
const MAX_KEPT: u64 = 256 << 20;

/// What one open file keeps. A backing is let go when as many bytes as it has have been loaded from it, so a loop over
/// all its views leaves nothing behind.
#[derive(Default)]
pub(crate) struct KeptValues(Mutex<State>);

#[derive(Default)]
struct State {
    uses: HashMap<Backing, Use>,
    kept: HashMap<Backing, Arc<HostBuffer>>,
    kept_len: u64,
}

/// The bytes that loads have had from a backing, and those that they read beyond that.
#[derive(Default)]
struct Use {
    delivered: u64,
    wasted: u64,
}

/// How a load is to get a view's values.
pub(crate) enum Fetch {
    Kept(Arc<HostBuffer>),
    /// It reads what the view needs.
    Own,
    /// It reads the backing that the view shares, and hands that to [`KeptValues::keep`].
    Shared,
}

impl KeptValues {
    /// Decides for a load of `wanted` bytes, which by itself would read `own` of the shared backing's values.
    pub(crate) fn plan(&self, shared: &Backing, own: u64, wanted: u64) -> Fetch {
        let State { uses, kept, kept_len } = &mut *lock(&self.0);
        let used = uses.entry(shared.clone()).or_default();
        used.delivered += wanted;
        used.wasted += own.saturating_sub(wanted);
        if used.delivered >= shared.len {
            uses.remove(shared);
            let Some(values) = kept.remove(shared) else { return Fetch::Own };
            *kept_len -= shared.len;
            return Fetch::Kept(values);
        }
        match kept.get(shared) {
            Some(values) => Fetch::Kept(values.clone()),
            None if used.wasted > MAX_WASTE * shared.len => {
                used.wasted = 0;
                Fetch::Shared
            }
            None => Fetch::Own,
        }
    }

    pub(crate) fn keep(&self, shared: &Backing, values: Arc<HostBuffer>) {
        let State { kept, kept_len, .. } = &mut *lock(&self.0);
        if *kept_len + shared.len > MAX_KEPT {
            kept.clear();
            *kept_len = 0;
        }
        if kept.insert(shared.clone(), values).is_none() {
            *kept_len += shared.len;
        }
    }
}
